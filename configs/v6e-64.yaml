# One v6e-64 slice.
base: paper.yaml
pod: {chip: v6e, chips: 64}
mesh: {data: -1, fsdp: 64, tensor: 1}
rows: 128
remat: full
