# One of verifiers' own environments, unchanged: TextArena's Wordle. It brings its tasks and its score.
#   python -m venv .venv-verifiers && .venv-verifiers/bin/pip install "verifiers[ta]==0.4.0" uv
model: ibm-granite/granite-4.0-350m

env:
  tasks: {generator: verifiers, count: 200}
  agent:
    verifiers: {taskset: {id: textarena, game: Wordle-v0}}
    python: ../../.venv-verifiers/bin/python
    workers: 8
  max_turns: 8

generation: {max_new_tokens: 64}
train: {steps: 20, tasks_per_step: 2, group_size: 4}
eval: {tasks: 16}
