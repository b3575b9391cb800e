# Natural Questions with search, for Qwen3-1.7B on a GPU. NOT RUN: its settings are a starting point.
# Questions by Google's annotators, passages cut by Liu et al. (CC BY-SA 3.0). They download on first use.
model: {name: Qwen/Qwen3-1.7B, lora: {r: 32, alpha: 64}}

env:
  system: Search, then answer in a few words.
  tasks:
    path: &data https://raw.githubusercontent.com/nelson-liu/lost-in-the-middle/29b8a6d0/qa_data/nq-open-oracle.jsonl.gz
    prompt: question
    answer: answers
  holdout: 0.15
  tools:
    - {type: search, corpus: {path: *data, text: "{ctxs.0.title}: {ctxs.0.text}"}, k: 3}
  max_turns: 4
  check: {type: exact_match, numbers: whole}
  rewards:
    turn:
      - {type: result_has_answer, weight: 0.5}
    outcome:
      - {type: exact_match, numbers: whole, weight: 1.0}
      - {type: f1, weight: 1.0}
      - {type: no_answer, weight: 0.2}

generation: {max_new_tokens: 768, max_thinking_tokens: 512, max_context: 8192}

train:
  steps: 200
  tasks_per_step: 32
  group_size: 8
  learning_rate: 2e-5
  guidance: false # this model calls tools already
