# A tiny model from scratch, on data that the run makes itself. It tries the machinery and learns nothing of speech.
synthetic: 40
model:
  scratch: {vocabulary: 400, speaker_encoder: false}
data: {row_patches: 48, max_seconds: 6}
rows: 8
accumulation: 1
steps: 20
optimizer: {learning_rate: 3e-3, warmup_steps: 2, decay_steps: 5}
remat: none
checkpoint_every: 5
validate_every: 10
sample_every: 0 # compiling the generator would add a quarter of a minute
