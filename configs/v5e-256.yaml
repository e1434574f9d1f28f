# One v5e-256 slice. With more slices, data grows: multiply rows by their number.
base: paper.yaml
pod: {chip: v5e, chips: 256}
mesh: {data: -1, fsdp: 16, tensor: 1}
rows: 512
remat: full
