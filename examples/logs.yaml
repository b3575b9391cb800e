# Learns from logged conversations: first by imitation, then by RL against the logged calls.
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  tasks: {path: logs.jsonl, conversations: messages}
  holdout: 0.3
  max_turns: 2

warm_start: {epochs: 1}

generation: {max_new_tokens: 80}

train: {steps: 20}
