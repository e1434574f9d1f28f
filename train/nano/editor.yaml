# The bundled model's editor. The recipe sets model.checkpoint to its VAE, and data.sources.
model:
  scratch:
    vocabulary: 512
    speaker_encoder: false
    lm: {num_layers: 5, hidden_size: 128, ffn_hidden_size: 256, num_heads: 4, num_key_value_heads: 4}
    semantic_encoder: {num_layers: 1, hidden_size: 64, ffn_hidden_size: 128, num_heads: 2}
    dit: {num_layers: 2, hidden_size: 96, ffn_hidden_size: 256, num_heads: 2}
data:
  weights: {tts: 1, text: 3, prosody: 5, pause: 1.5, mixed: 1.5}
  row_patches: 192
  max_seconds: 8
  concatenate: 0
  enhance: 0
  background: 0
  condition_dropout: 0.08
  time_power: 2
rows: 2
accumulation: 1
steps: 18000
optimizer: {kind: muon, learning_rate: 3e-3, warmup_steps: 200, decay_steps: 9000, final_fraction: 0.02, clip: 1}
loss: {stop: 0.1}
remat: none
unroll: true
checkpoint_every: 1000
validate_every: 1000
validation_batches: 16
sample_every: 0
