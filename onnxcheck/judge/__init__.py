"""Decides what is right and what is wrong. No other package does.

| what is judged | where |
|---|---|
| a whole job: pass, fail or inconclusive | `verdict` |
| a region of `check` | `region`, then `values` |
| a site of `compare` | `site`, then `values` or `quantization` |
| a case of `conformance` | `case`, then `values` |
| the model run uncut | `whole_model`, with `spread` and `threads` |
| the outputs of a conversion | `outputs` |
| one side's values | `screen` if that is enough, and else `against_oracle` with `noise` |

All but `verdict` answer with a `Judgement`. Their numbers are in `onnxcheck.thresholds`.
"""
