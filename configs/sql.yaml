# Teaches a 135M model to answer questions about a SQLite database by querying it.
# The database is Luis Rocha's Chinook (MIT-style licence). For your own: toolrl init --database my.sqlite
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  system: Query the database, then answer with the value.
  tasks:
    generator: sql
    database: &database https://raw.githubusercontent.com/lerocha/chinook-database/7f677725/ChinookDatabase/DataSources/Chinook_Sqlite.sqlite
    count: 2500
    options:
      tables: &tables [Album, Artist, Invoice, Track]
      kinds: [lookup, count] # also: extreme, join
  tools:
    - {type: sql, database: *database, tables: *tables, max_rows: 3, max_result_chars: 200, cache: true}
  examples: # from the training split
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

generation: {max_new_tokens: 56}

train: {steps: 30}

eval: {tasks: 200}
