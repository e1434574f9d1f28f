# One host with 8 H100s. With more hosts, data grows: multiply rows by their number.
base: paper.yaml
pod: {chip: h100, chips: 8}
mesh: {data: -1, fsdp: 8, tensor: 1}
rows: 16
remat: products
