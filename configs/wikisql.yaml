# Teaches a 135M model to query a table, from questions and their answers alone (WikiSQL).
# The questions are by crowd workers for Salesforce (BSD 3-Clause). Training sees none of their queries.
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  system: Query the table.
  tasks:
    generator: wikisql.py:tasks
    options: {source: &archive "https://github.com/salesforce/WikiSQL/raw/7857cfd8aefcc9823245c370f9e39ecd55745ea6/data.tar.bz2", split: train}
    count: 60000
  eval_tasks:
    generator: wikisql.py:tasks
    options: {source: *archive, split: test}
    count: 60000
  world: wikisql.py:Table # its `score` says whether the result is the answer, and is the only reward
  tool_prompt: compact
  max_turns: 1
  examples: # model-written, on made-up tables
    - prompt: "Columns: player | position | school\nWhich school did Dana Reyes attend?"
      columns: {header: [player, position, school], rows: [[dana reyes, guard, duke], [ian cole, center, ohio]], expected: [duke]}
      calls: [{name: query, arguments: {column: school, where: {player: Dana Reyes}}}]
    - prompt: "Columns: date | home team | score | venue\nWhat was the home team on 4 May 1974?"
      columns: {header: [date, home team, score, venue], rows: [[4 may 1974, carlton, 3-1, east oval]], expected: [carlton]}
      calls: [{name: query, arguments: {column: home team, where: {date: 4 May 1974}}}]
    - prompt: "Columns: no. | title | directed by | air date\nName the title for the episode directed by lee marsh"
      columns: {header: [no., title, directed by, air date], rows: [[1.0, pilot, lee marsh, june 2]], expected: [pilot]}
      calls: [{name: query, arguments: {column: title, where: {directed by: lee marsh}}}]
    - prompt: "Columns: year | tournament | surface | result\nWhat is the Result when the Surface is clay and the Year is 1998?"
      columns: {header: [year, tournament, surface, result], rows: [[1998.0, rome, clay, won], [1999.0, rome, clay, lost]], expected: [won]}
      calls: [{name: query, arguments: {column: result, where: {surface: clay, year: "1998"}}}]
    - prompt: "Columns: district | incumbent | party\nHow many districts have a party of green?"
      columns: {header: [district, incumbent, party], rows: [[north, ames, green], [south, boyd, green]], expected: [2.0]}
      calls: [{name: query, arguments: {column: district, where: {party: green}, aggregate: count}}]
    - prompt: "Columns: rank | nation | gold | silver\nWhat is the highest gold with a silver less than 3 and a rank larger than 1?"
      columns: {header: [rank, nation, gold, silver], rows: [[1.0, peru, 9.0, 2.0], [2.0, chad, 5.0, 1.0], [3.0, fiji, 4.0, 0.0]], expected: [5.0]}
      calls: [{name: query, arguments: {column: gold, where: {silver: "<3", rank: ">1"}, aggregate: max}}]
    - prompt: "Columns: driver | team | laps | grid\nWhich lowest grid has more than 40 laps?"
      columns: {header: [driver, team, laps, grid], rows: [[kerr, lotus, 52.0, 6.0], [diaz, march, 44.0, 9.0]], expected: [6.0]}
      calls: [{name: query, arguments: {column: grid, where: {laps: ">40"}, aggregate: min}}]
    - prompt: "Columns: week | opponent | attendance\nWhat is the average attendance against the Bay Hawks?"
      columns: {header: [week, opponent, attendance], rows: [[1.0, bay hawks, 300.0], [5.0, bay hawks, 500.0]], expected: [400.0]}
      calls: [{name: query, arguments: {column: attendance, where: {opponent: Bay Hawks}, aggregate: avg}}]

generation: {max_new_tokens: 96}

train: {minutes: 30}
eval: {tasks: 2000, validation_tasks: 128}
