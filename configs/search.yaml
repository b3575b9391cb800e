# Teaches a 135M model to look up Natural Questions in Wikipedia passages and answer from them.
# Questions by Google's annotators, passages cut by Liu et al. (CC BY-SA 3.0). They download on first use.
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  system: Search, then answer in a few words.
  tasks:
    path: &data https://raw.githubusercontent.com/nelson-liu/lost-in-the-middle/29b8a6d0/qa_data/nq-open-oracle.jsonl.gz
    prompt: question
    answer: answers
  holdout: 0.15
  tools:
    - {type: search, corpus: {path: *data, text: "{ctxs.0.title}: {ctxs.0.text}"}, k: 1}
  examples: # from the training split
    - prompt: who wrote the song be thankful for what you got
      calls: [{name: search, arguments: {query: who wrote the song be thankful for what you got}}]
      answer: William DeVaughn
    - prompt: when is the next deadpool movie being released
      calls: [{name: search, arguments: {query: when is the next deadpool movie being released}}]
      answer: May 18, 2018
    - prompt: where was the movie strangers prey at night filmed
      calls: [{name: search, arguments: {query: where was the movie strangers prey at night filmed}}]
      answer: Covington, Kentucky
  max_turns: 2
  check: {type: exact_match, numbers: whole}
  rewards:
    turn:
      - {type: result_has_answer, weight: 0.5}
    outcome:
      - {type: exact_match, numbers: whole, weight: 1.0}
      - {type: f1, weight: 1.0}
      - {type: no_answer, weight: 0.2}

generation: {max_new_tokens: 48}

train:
  steps: 40
  tasks_per_step: 4
  group_size: 8
  learning_rate: 3e-5
  # Most answers stay wrong at this size, so guidance would never fade on correctness.
  guidance: {fade_on: answered}
