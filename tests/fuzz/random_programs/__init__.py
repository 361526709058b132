"""Random programs under random schedules, checked against a plain evaluator.

language        the description of a program, which knows nothing of Treadle
evaluator       what a description computes, in NumPy
draft           a program under construction: sizes, data, and reads that stay in bounds
programs        the kinds of stage, and `draw_program`
declaration     a description as `te` source text
script          runs source text and keeps it, so that a reproduction is what really ran
nests           our own model of a schedule's loops, and what is certainly legal in it
primitives      each primitive as a line of the script and a change to the model
schedules       random moves and realistic recipes, and `draw_schedule`
guarded         arrays that expose stray reads and writes
cases           `run_case(seed)`, which puts it all together
kernels         our own model of GPU kernels, and what is certainly legal in them
gpu_primitives  the primitives that need that model
gpu_schedules   realistic and wild GPU schedules, and `draw_gpu_schedule`
gpu_cases       `run_gpu_case(seed)`, on the simulator or on OpenCL
scripted        schedule calls for recipes that need no model of their loops
tiles           a program with one stage cut into tiles, and how many of them are full
patterns        an intrinsic's pattern, derived from that stage
intrinsics      the intrinsic as `ir_builder` source text
tile_schedules  a schedule that makes the tiles and tensorizes them
tile_cases      `run_tile_case(seed)` and `run_gpu_tile_case(seed)`
scans           random recurrences, and `draw_scan`
scan_cases      their schedules, `run_scan_case(seed)` and `run_gpu_scan_case(seed)`
rounding_cases  16-bit sums, and products that must round before the next stage adds them
auto_cases      the programs and the scans under `treadle.autoschedule`
twin            a stand-in for `te` that runs a formula's source on NumPy, with error bounds
formula_draft   a `jit` function under construction: its sizes, inputs and lines
formula_nests   a `te.compute` with nested reductions
formulas        the other steps of such a function, and `draw_formula`
formula_checks  its arrays and views, and the comparison of a call with the twin
jit_cases       `run_jit_case(seed)` and `run_gpu_jit_case(seed)`
gradient_formulas  float64 formulas with every kind of index, bound and reducer
gradient_checks    their inputs, and the comparison of gradients with finite differences
gradient_cases     `run_gradient_case(seed)`
schedules_only  the schedules of all those cases, neither built nor run
proofs          how much of those cases the verifier proves
mutants         kernels broken on purpose, which the verifier must refute
survey          many cases, with the failures grouped by cause

From `tests/`, `python -m fuzz.random_programs SEED` reruns and prints one case, and with
`--count N` it surveys N of them. `--gpu` draws GPU schedules for the same programs.
`--tensorize`, `--scan`, `--rounding`, `--jit` and `--auto` draw those families instead, with or
without `--gpu`. `--gradient` checks `te.gradient`, on the CPU.
"""
