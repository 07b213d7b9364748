# Extends SmolLM2-135M to four times its context, on two CPU cores. Run `python recipes/python_text.py` first.
model: HuggingFaceTB/SmolLM2-135M
# The model really has 8,192 positions. It is cut to 512 here, so that a CPU can train it.
# On GPUs, remove this line and raise max_length.
config_overrides: {max_position_embeddings: 512}
max_length: 2K
extend_context: true

data:
  - {path: runs/python_text/prose_train.jsonl, name: prose, weight: 1}
  - {path: runs/python_text/code_train.jsonl, name: code, weight: 1}
eval_data:
  - {path: runs/python_text/prose_test.jsonl, name: prose}
  - {path: runs/python_text/code_test.jsonl, name: code}
eval_needles: true

steps: 16
learning_rate: 1e-4
output_dir: runs/extend_smollm2

deepspeed_config:
  train_micro_batch_size_per_gpu: 1
  zero_optimization: {stage: 2, reduce_bucket_size: 30000000}
  sequence_parallel: {size: 2}
