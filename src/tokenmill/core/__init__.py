"""Small utilities that every other package uses. This package imports none of the others.

- Options and errors: `options` (typed option groups), `option_help` (the help that commands
  share), `quantities` (counts such as 400k), `command_line` (how parameters are typed, and a call
  as a command), `errors` and `hub_errors` (those of the Hugging Face Hub's client).
- Files: `atomic` (writes that a kill cannot tear), `hashing` (checksums), `cache` (results that
  are kept between runs) and `decoding` (any text encoding to UTF-8).
- Showing results: `progress` (logs, warnings and progress bars), `table` (plain text), and
  `html_page` with `charts`.
- Computation: `counters` (tallies that workers add up), `permutation` (seeded shuffles),
  `arrays` (NumPy helpers), `scratch` (arrays too large for memory) and `jinja_sandbox`
  (rendering of untrusted templates).
- The process: `lazy` (imports on first use), `cpus` (how many it may use), `memory`, `cgroups`
  (where a container's limits on both are found) and `thread_map` (a lazy `map` in threads).
"""
