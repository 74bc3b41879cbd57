# Qwen3-1.7B, full fine-tuning, on one 80 GB GPU: cold start, CERL, baselines, evaluation.
# NOT RUN. The memory plan is calculated; the learning rates and token limits are not tuned.
#
#   cerl train --config recipes/qwen3-1.7b-full.yaml --dry-run --card h100
#   cerl compare --config recipes/qwen3-1.7b-full.yaml

model: Qwen/Qwen3-1.7B
output_dir: ../runs/qwen3-1.7b-full
device: cuda

data: zwhe99/DeepMath-103K
limit: 16384
# The held-out problems are the test split. Set eval_data to evaluate on a benchmark instead.
holdout: 0.01
eval_limit: 256

# Eight rounds at these token limits and a prompt of up to 1,000 tokens fit a 32k path.
max_thought_tokens: 3584
max_state_tokens: 384
max_rounds: 8

# The cold start splits the dataset's long traces into rounds.
source: traces
sft_batch_size: 32
sft_learning_rate: 2e-5

batch_size: 16
learning_rate: 1e-6
max_steps: 500
save_steps: 50
