# Teaches two dependent calls in a stateful shop: find a customer's order, then cancel or ship it.
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  system: You run an order desk.
  tasks: {generator: shop.py:tasks, count: 2500}
  world: shop.py:Shop # its methods are the tools, and its `score` is the check
  examples:
    - prompt: Cancel what nibo7 ordered.
      columns: {customer: nibo7, order: 4821, wanted: cancelled}
      calls:
        - {name: find_order, arguments: {customer: nibo7}}
        - {name: cancel_order, arguments: {number: 4821}}
    - prompt: Ship what petu305 ordered.
      columns: {customer: petu305, order: 1937, wanted: shipped}
      calls:
        - {name: find_order, arguments: {customer: petu305}}
        - {name: ship_order, arguments: {number: 1937}}
    - prompt: zafe2 asks us to cancel.
      columns: {customer: zafe2, order: 7260, wanted: cancelled}
      calls:
        - {name: find_order, arguments: {customer: zafe2}}
        - {name: cancel_order, arguments: {number: 7260}}
  max_turns: 2
  rewards:
    turn:
      - {type: function, ref: shop.py:found_order, weight: 0.5, once: true}
    outcome: [env_score]

generation: {max_new_tokens: 40}

train: {steps: 30}

eval: {tasks: 200}
