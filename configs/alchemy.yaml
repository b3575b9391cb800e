# Teaches a 135M model to follow five instructions in a row, from the states that they lead to alone (SCONE's Alchemy).
# The dialogues are by crowd workers for Long, Pasupat and Liang. No licence is stated: see nlp.stanford.edu/projects/scone.
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  system: Follow each instruction with one action.
  tasks:
    generator: alchemy.py:tasks
    options: {folder: &folder "https://raw.githubusercontent.com/junzeye/neural-meaning-representation/f0b5357bce8816c36c5219e34f4116497d1bcc55/rlong", split: train}
    count: 3657
  eval_tasks:
    generator: alchemy.py:tasks
    options: {folder: *folder, split: test}
  world: alchemy.py:Bench
  tool_prompt: compact
  max_turns: 5
  rewards:
    turn: [{type: function, ref: alchemy.py:right_state, weight: 0.2}]
    outcome: [env_score]
  examples: # model-written
    - prompt: "Beakers:"
      columns:
        start: rr _ ggg y oooo p _
        instructions: [remove two units from the third beaker, add the yellow one to the first beaker, mix it, empty the purple beaker, remove one unit of orange]
        states: [rr _ g y oooo p _, rry _ g _ oooo p _, bbb _ g _ oooo p _, bbb _ g _ oooo _ _, bbb _ g _ ooo _ _]
      calls:
        - {name: drain, arguments: {beaker: 3, units: 2}}
        - {name: pour, arguments: {source: 4, target: 1}}
        - {name: mix, arguments: {beaker: 1}}
        - {name: drain, arguments: {beaker: 6, units: 1}}
        - {name: drain, arguments: {beaker: 5, units: 1}}
    - prompt: "Beakers:"
      columns:
        start: _ yyy pp _ r gggg o
        instructions: [empty the second beaker, tip the last beaker into the red one, discard three units of green, pour the rest into the third beaker, stir that one]
        states: [_ _ pp _ r gggg o, _ _ pp _ ro gggg _, _ _ pp _ ro g _, _ _ ppg _ ro _ _, _ _ bbb _ ro _ _]
      calls:
        - {name: drain, arguments: {beaker: 2, units: 3}}
        - {name: pour, arguments: {source: 7, target: 5}}
        - {name: drain, arguments: {beaker: 6, units: 3}}
        - {name: pour, arguments: {source: 6, target: 3}}
        - {name: mix, arguments: {beaker: 3}}

generation: {max_new_tokens: 40}

train: {minutes: 120}
eval: {tasks: 899}
