# The recipe of the dots.tts.edit paper. The presets for pods build on it.
# Name your prepared folders with 'data.sources=[gs://bucket/tts, gs://bucket/pairs]'.
model:
  checkpoint: dots-studio/dots.tts-base
data:
  concatenate: 0.6
  max_seconds: 40
  # Unless data.weights says otherwise, tts, text, emotion, prosody and pause are drawn 48:4:4:2:1.
optimizer:
  learning_rate: 2e-5
  beta1: 0.9
  beta2: 0.99
  weight_decay: 0.01
  clip: 2
  warmup_steps: 1000
  decay_steps: 15000
  final_fraction: 0.15
accumulation: 2
precision: bfloat16
# The paper gives neither of these.
steps: 100000
rows: 2
