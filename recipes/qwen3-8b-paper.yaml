# The paper's setting: Qwen3-8B, full fine-tuning, for eight 80 GB GPUs that shard the
# optimizer state: cold start, CERL, baselines, evaluation.
# NOT RUN. The memory plan is calculated. The model, dataset, 32k context and preset are the
# paper's; the learning rates, batch size and token limits are ours, and are not tuned.
#
#   cerl train --config recipes/qwen3-8b-paper.yaml --dry-run --card h100 --ranks 8
#   mpirun -n 8 --bind-to none cerl compare --config recipes/qwen3-8b-paper.yaml
#
# It needs Open MPI and NCCL: see docs/ranks.md. Multi-GPU training has not been run either.
# As a single process it also fits one such GPU, and offloads 107 GiB to host memory.

model: Qwen/Qwen3-8B
output_dir: ../runs/qwen3-8b-paper
device: cuda
preset: paper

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
sft_learning_rate: 1e-5

batch_size: 32
learning_rate: 1e-6
max_steps: 500
save_steps: 50
