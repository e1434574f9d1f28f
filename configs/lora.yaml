# A fine-tune for one GPU.
model:
  checkpoint: dots-studio/dots.tts.edit
lora: {rank: 16, alpha: 32}
data: {row_patches: 512}
rows: 2
accumulation: 2
steps: 2000
optimizer: {learning_rate: 1e-4, warmup_steps: 50, decay_steps: 400}
checkpoint_every: 200
validate_every: 200
sample_every: 1000
