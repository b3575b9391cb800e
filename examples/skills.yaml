# Three skills in one recipe. `toolrl rounds` trains a specialist for each, and `toolrl train` trains them jointly.
# The database is Luis Rocha's Chinook (MIT-style licence).
model: HuggingFaceTB/SmolLM2-135M-Instruct

envs:
  - name: calculator
    system: Answer with a number.
    tasks: {generator: arithmetic, count: 2500}
    tools: [calculator]
    examples:
      - prompt: Add 5120 and 786.
        calls: [{name: calculator, arguments: {expression: 5120+786}}]
        answer: "5906"
      - prompt: What is 314 times 2093?
        calls: [{name: calculator, arguments: {expression: 314*2093}}]
        answer: "657202"
      - prompt: Decrease 7448 by 659.
        calls: [{name: calculator, arguments: {expression: 7448-659}}]
        answer: "6789"
      - prompt: Divide 98376 by 4099.
        calls: [{name: calculator, arguments: {expression: 98376/4099}}]
        answer: "24"
    max_turns: 2
    check: exact_match
    rewards:
      turn:
        - {type: result_has_answer, weight: 0.5}
      outcome:
        - {type: exact_match, weight: 1.0}

  - name: sql
    system: Query the database, then answer with the value.
    tasks:
      generator: sql
      database: &database https://raw.githubusercontent.com/lerocha/chinook-database/7f677725/ChinookDatabase/DataSources/Chinook_Sqlite.sqlite
      count: 2500
      options:
        tables: &tables [Album, Artist, Invoice, Track]
        kinds: [lookup, count]
    tools:
      - {type: sql, database: *database, tables: *tables, max_rows: 3, max_result_chars: 200, cache: true}
    examples:
      - prompt: What is the Name of the Artist with ArtistId 17?
        calls: [{name: sql, arguments: {query: SELECT Name FROM Artist WHERE ArtistId = 17}}]
        answer: Chico Buarque
      - prompt: How many Invoice rows have BillingCity 'Prague'?
        calls: [{name: sql, arguments: {query: SELECT COUNT(*) FROM Invoice WHERE BillingCity = 'Prague'}}]
        answer: "14"
      - prompt: Give the ArtistId of the Album whose AlbumId is 48.
        calls: [{name: sql, arguments: {query: SELECT ArtistId FROM Album WHERE AlbumId = 48}}]
        answer: "68"
    max_turns: 2
    check: {type: exact_match, numbers: whole}
    rewards:
      turn:
        - {type: result_has_answer, weight: 0.5}
      outcome:
        - {type: exact_match, numbers: whole}

  - name: shop
    system: You run an order desk.
    tasks: {generator: ../configs/shop.py:tasks, count: 2500}
    world: ../configs/shop.py:Shop
    examples:
      - prompt: We need to cancel what nibo7 ordered.
        columns: {customer: nibo7, order: 4821, action: cancel}
        calls:
          - {name: find_order, arguments: {customer: nibo7}}
          - {name: change_order, arguments: {number: 4821, action: cancel}}
      - prompt: Look up petu305 and ship the order.
        columns: {customer: petu305, order: 1937, action: ship}
        calls:
          - {name: find_order, arguments: {customer: petu305}}
          - {name: change_order, arguments: {number: 1937, action: ship}}
      - prompt: zafe2 asks us to refund an order.
        columns: {customer: zafe2, order: 7260, action: refund}
        calls:
          - {name: find_order, arguments: {customer: zafe2}}
          - {name: change_order, arguments: {number: 7260, action: refund}}
    max_turns: 2
    rewards:
      turn:
        - {type: function, ref: ../configs/shop.py:found_order, weight: 0.5, once: true}
      outcome: [env_score]

generation: {max_new_tokens: 56}

train: {steps: 30}

eval: {tasks: 100}
