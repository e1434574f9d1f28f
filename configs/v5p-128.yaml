# One v5p-128 slice, which has 64 chips.
base: paper.yaml
pod: {chip: v5p, chips: 64}
mesh: {data: -1, fsdp: 64, tensor: 1}
rows: 256
remat: products
