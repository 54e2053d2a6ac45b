"""Every number that can change a judgement or a finding, with what it decides and where it comes from.

Each comment ends with one of three sources:

- Derived: it follows from the stated argument. Change it only if the argument is wrong.
- Measured: the named script prints what it rests on. Run that before and after a change.
- Tuned: it was chosen so that healthy models pass and planted faults do not, and nothing more.

A *unit* is the largest relative error of one rounding: 2^-24 in float32, 2^-11 in float16. An error or a gap
with no unit is a relative L2 norm. What each op may add to a bound stands with its kernel, in `oracle/`.
"""

# --- The verdict of a job: judge/verdict.py

# The share of the nodes or cases, asked for and reached, that a pass must have judged.
# Tuned: a provider that hands some ops back still passes, and one that hands most back does not.
PASS_MIN_JUDGED_SHARE = 0.5

# --- The screen: judge/screen.py, judge/allowance.py. It takes its other numbers from the oracle's bounds.

# The last addition of a fused region may differ between the sides by this many units of its result.
# Derived: one ulp. The oracle's lenient bound is 3 units, of which the reference's rounding takes 1.
SCREEN_ADDITION_UNITS = 2

# Up to this size, a tensor with a zero of the other sign goes to the oracle, which names the side that has it.
# Tuned: the oracle takes a few milliseconds for that many.
ZERO_SIGN_MAX_ELEMENTS = 2**16

# --- Closeness, where there are no bounds: judge/closeness.py

# The worst, rms and mean difference in units that still count as rounding, in float32 after a dot product.
# Measured by benchmarks/thresholds.py: just above the differences between healthy runtimes.
CLOSE_AFTER_PRODUCTS = (300, 10, 0.5)

# The same without a dot product.
# Measured by benchmarks/thresholds.py: likewise.
CLOSE_OTHERWISE = (40, 10, 1)

# The same in a narrower type, whose sums are kept in float32.
# Tuned.
CLOSE_IN_NARROW_TYPES = (4, 0.6, 0.15)

# The worst element may be this many times the rms. After a Relu, healthy runtimes come near that.
# Tuned.
WORST_OVER_RMS = 32

# One that stands alone may be this share of the limit on the worst more, and at least an ulp.
# Tuned.
LONE_ERROR_SHARE = 0.1

# Noise has a mean by chance, so the limit on it rises by this many times the rms over the root of the count.
# Derived: two standard errors.
BIAS_CHANCE = 2

# A tensor's typical size is its rms, but at most this many times its median, which huge elements do not move.
# Tuned.
TYPICAL_SIZE_MEDIANS = 4

# Elements below this are masked, and say nothing of the typical size.
# Derived: half of -1e4, the mildest mask in use.
MASKED_BELOW = -1e4 / 2

# --- One side against the oracle: judge/against_oracle.py, judge/noise.py

# Errors are too large if their rms is this many times that of typical rounding.
# Tuned: the draws assume the least accurate order of summation, so healthy kernels stay near 1 or below.
NOISE_MAX_RATIO = 2

# Few elements give a rough rms, so the ratio may be higher by this over the root of their count.
# Derived: the ratio of two such rms has a standard error of 1 / sqrt(count); this is 5 of those at the limit.
NOISE_RATIO_CHANCE = 5 * NOISE_MAX_RATIO

# Without a dot product the ratio may be this many times higher: a fitted function's errors are not random.
# Tuned.
NOISE_ALLOWANCE_WITHOUT_PRODUCT = 4

# Errors look like noise only if their mean size is this share of their rms. A few wrong elements have less.
# Tuned: a bell curve has 0.8.
NOISE_MIN_SPREAD = 0.25

# Errors look like noise only up to this correlation with the values.
# Tuned: a float16 accumulator drops small terms, which correlates by 0.25 in MiniLM's attention on WebGPU.
NOISE_MAX_CORRELATION = 0.6

# Few elements correlate by chance, so that limit rises by this over the root of their count.
# Derived: a correlation has a standard error of 1 / sqrt(count), and this is 3 of those.
NOISE_CORRELATION_CHANCE = 3

# Errors that follow the products this closely are a wrong factor, whatever the published limits allow.
# Tuned.
WRONG_FACTOR_MIN_CORRELATION = 0.9

# Fewer errors than this show no pattern: neither a wrong factor nor the noise of a lower precision.
# Derived: from here on, chance correlates by about 0.9 / 5, so a wrong factor stands out by 5 standard errors.
PATTERN_MIN_ELEMENTS = round((5 / WRONG_FACTOR_MIN_CORRELATION) ** 2) + 1

# A lower precision explains errors only if they reach this share of its typical rounding.
# Tuned.
LOWER_PRECISION_MIN_RATIO = 0.02

# A finding counts as wrong those elements that are this many times the rms of typical rounding off.
# Derived: a bell curve gets this far once in two million elements.
OUTLIER_DEVIATIONS = 5

# Typical rounding is drawn until the draws hold this many elements together. It costs only time.
# Derived: their rms is then known to 1 / sqrt(2 * 16,384), about half a per cent.
NOISE_SAMPLE_ELEMENTS = 16_384

# However small the tensor, there are at most this many draws.
# Tuned.
NOISE_MAX_DRAWS = 6

# Bounds are too wide to mean much if this share of them allows `GROSS_ERROR`.
# Tuned.
WIDE_BOUNDS_MIN_SHARE = 0.1

# Wide bounds alone do not excuse an error this large; the region is then `unjudged`.
# In `compare`, an unjudged site at equal precision fails above it. Tuned.
GROSS_ERROR = 0.1

# A gross error does pass if a draw of typical rounding comes within this factor of it.
# Tuned.
GROSS_ERROR_DRAW_FACTOR = 4

# An error is far beyond good practice at this many times its bound, or the limit on its rms.
# Tuned.
FAR_BEYOND_FACTOR = 2

# --- Errors that follow the values: judge/trend.py, judge/fit.py

# A factor or an offset of fewer units is no finding.
# Derived: a scalar that was rounded, or a result that was truncated, is off by up to 2, and 4 must be found.
TREND_MIN_UNITS = 3

# From this many units on a gain is large, and counts even where other errors lie on top of it.
# Derived: 1% in float16, which is half of the 2% that must always be found.
TREND_LARGE_UNITS = 20

# But a large gain is at least this.
# Derived: half of the 0.1% that must always be found in float32.
TREND_LARGE_GAIN = 5e-4

# A large gain must correlate with the errors this well.
# Tuned: twice what a float16 accumulator does; see `NOISE_MAX_CORRELATION`.
TREND_PARTIAL_CORRELATION = 0.5

# Noise may pass Student's test for a gain with this probability.
# Derived: a large model has some 10,000 fits, so this is one in a hundred models, before all other tests.
TREND_CHANCE = 1e-6

# The rows of a narrow accumulator may agree on a factor with this probability.
# Tuned: four rows can then show a factor of 4 units.
TREND_ROWS_CHANCE = 1e-3

# A gain must be this many times those that rounding gives to the same pattern.
# Tuned: six draws give only a rough deviation, but they are larger than real rounding.
TREND_DEVIATIONS = 5

# The part of the errors that follows the pattern must be this many times the typical rounding of float32.
# Derived: a function that is at the end of its bound everywhere errs by sqrt(3) times a uniform draw.
TREND_MIN_NOISE_RATIO = 3**0.5

# In a fit, this share of the elements, those with the tightest bounds, weigh the same.
# Tuned: otherwise a handful of values near zero carry the whole fit of an offset.
TREND_LEVELLED_SHARE = 0.1

# No trend is looked for in errors of up to this many times those of the correctly rounded result.
# Tuned: it spares a backend that computes in float32 and rounds once.
TREND_MIN_ERROR_RATIO = 1.2

# A fault in an inner node is named only if it leaves this many times less of the errors than a later one.
# Tuned.
TREND_BETTER_FIT_FACTOR = 1.05

# --- Two sides against each other: judge/values.py, judge/pool_rounding.py

# Where no bound is known, a difference above this is a finding. Smaller ones are `unjudged`.
# Tuned.
NO_BOUND_MAX_ERROR = 1e-2

# The same for narrow types, in units, where that is more.
# Tuned.
NO_BOUND_MAX_UNITS = 64

# Two wrong sides share their fault if they are this many times closer to each other than to the oracle.
# Tuned.
SHARED_FAULT_FACTOR = 10

# The tolerance that stands in when only one of --atol and --rtol is given.
# Derived: it is ParallelCheck's default.
DEFAULT_TOLERANCE = 1e-5

# A quantised average this near a tie, in codes, may round either way. It decides only a note's wording.
# Tuned: well above float32's error in a usual window, and well below any other rule's.
POOL_TIE_CODES = 0.01

# --- The whole-model run: judge/whole_model.py, judge/spread.py, judge/visibility.py

# The seed of each noisy replay, and its noise in units.
# Tuned: the amplitudes span those of healthy kernels, and a near tie flips in one of two opposite replays.
NOISY_REPLAYS = ((0, 1), (1, 3), (2, 8), (2, -8), (3, 8), (3, -8))

# Rounding explains a difference of up to this many times the spread that one unit of noise causes.
# Measured by benchmarks/thresholds.py: healthy models need a fraction of it, and a fault of 1e-4 far more.
WHOLE_MODEL_MARGIN = 10

# A difference of this many units needs no replay.
# Derived: the strongest replay's noise on the output itself.
WHOLE_MODEL_FLOOR_UNITS = max(amplitude for _, amplitude in NOISY_REPLAYS)

# Nor does one of up to this many times the regions' own differences, added in squares.
# Measured by benchmarks/thresholds.py: how much healthy models amplify that sum.
WHOLE_MODEL_AMPLIFICATION = 4

# But beyond this many units, a difference always needs a replay.
# Tuned: well below the 168 units of float32 that a fault of 1e-5 is.
WHOLE_MODEL_MAX_FLOOR_UNITS = 64

# Faults that were found, and conversions, may act this many times as strongly in the whole model as in a replay.
# Tuned.
KNOWN_DIFFERENCE_FACTOR = 2

# An output that rounding may move this far proves little, and gets a `sensitive` note.
# Tuned.
SENSITIVE_OUTPUT_ERROR = 0.3

# An inaccurate region is a finding if it moves an output this far, and further than rounding can.
# Tuned: half of the 2% that must always be found in float16, and twice what float16 costs a sound model.
VISIBLE_OUTPUT_ERROR = 0.01

# Noise flips a quantised value as often as it would one of this size, in codes.
# Derived: the standard deviation of 8-bit codes whose range spans 8 deviations.
TYPICAL_CODE = 2**8 // 8

# Threads are no fault if they move the reference's outputs within this factor of the candidate's.
# Tuned.
THREADS_ALIKE_FACTOR = 10

# A node that combines writes at repeated indices runs this often with several threads.
# Tuned: that misses a race of 1 run in 200 once in 20,000 times, if the runs are independent.
RACE_RUNS = 2000

# Its runs end after this many seconds, however few they were.
# Tuned: a node that takes 1.5 ms gets all of them. In a slower one more writes meet in each run.
RACE_SECONDS = 3

# A node whose writes overlap in a fixed pattern, as those of a ConvTranspose do, runs this often.
# Tuned: many models have some, and kernels can keep such writes apart. It finds 98% of races of 1 run in 50.
OVERLAP_RUNS = 200

# Its runs end after this many seconds.
# Tuned: a decoder with a few such nodes takes under a second more.
OVERLAP_SECONDS = 0.2

# A node like one that has passed is repeated only if this many times as many of its writes meet.
# Tuned.
RACE_RETRY_FACTOR = 4

# No further node is repeated once one job has spent this many seconds on that.
# Tuned.
RACE_JOB_SECONDS = 15

# Up to this many nodes, the oracle judges a whole model, or what shrinking has left of one.
# Tuned: bounds that are carried through more are too wide to tell anything, and slow.
ORACLE_MAX_NODES = 48

# --- The constants of a conversion: judge/sites/constants.py, judge/sites/weights.py

# A float constant is a rounding of the original's if it is within this many units.
# Derived: one ulp, since some converters truncate.
CONSTANT_MAX_UNITS = 2

# From this size on, a constant that is smaller than the original's may have been clamped to its type's range.
# Derived: the limit of onnxconverter-common, which is the lowest in use.
CLAMPED_FROM = 1e4

# A bias of fewer elements is never taken for one that corrects a quantised weight.
# Tuned: a changed scalar or pair is always a fault.
CORRECTION_MIN_ELEMENTS = 4

# A weight's factor or offset is wrong if it is this many standard errors from none.
# Derived: chance gets this far once in 10^10 blocks.
WEIGHT_CHANCE_DEVIATIONS = 6.5

# A sound quantiser may also change a weight's size by this many times the square of its relative error.
# Derived: that which minimises the error shrinks it by once that, and one that adds noise grows it by as much.
WEIGHT_MAX_SHRINKAGE = 2

# The median error of a quantised weight may be this many steps.
# Tuned: GPTQ, which moves codes furthest, passes.
WEIGHT_MAX_TYPICAL_STEPS = 1

# One code is wrong if it is this many times further off than the large errors of the others.
# Tuned: likewise.
WEIGHT_OUTLIER_FACTOR = 8

# A factor that was fitted to a row or a column of a weight may be this many standard errors off.
# Tuned: every row is then that far off at once, which chance never does.
FITTED_FACTOR_DEVIATIONS = 4

# --- A site of a conversion: judge/sites/

# A site of more nodes counts as not aligned, and has no bound.
# Tuned: an unfused attention block with its projections fits.
SITE_MAX_NODES = 96

# At reduced precision, a site with no bound is a finding above this error.
# Tuned.
REDUCED_NO_BOUND_MAX_ERROR = 0.5

# A site in a narrower float passes up to this many units. A weight may differ by as many and count as unchanged.
# Tuned: its inputs, its weights and its result are each rounded once.
NARROW_FLOAT_SITE_UNITS = 4

# A wrong site is only a note if its impact is below one unit of its type, and below this.
# Derived: one step of 8 bits, so that the coarse unit of fewer bits excuses nothing visible.
HARMLESS_MAX_IMPACT = 2.0**-8

# A quantised site may err by this many times what its steps explain.
# Tuned.
QUANTIZED_SITE_MARGIN = 4

# The noise of packed or few-bit weights, in units of their type.
# Derived: a block of normal weights spans about 6 deviations, and 6 / sqrt(12) rounds up to this.
PACKED_NOISE_UNITS = 2

# Calibration may clip outliers on purpose, up to this error.
# Tuned.
CLIPPING_MAX_ERROR = 0.15

# Beyond that, clipping is the cause if it makes this share of the site's error.
# Tuned.
CLIPPING_MIN_SHARE = 0.5

# A scale is too large if no sample uses this share of the codes.
# Tuned: three bits are wasted.
FEW_CODES_SHARE = 1 / 8

# Wasted codes are a finding only above this impact.
# Tuned.
FEW_CODES_MIN_IMPACT = 0.05

# A conversion that passes with an end-to-end error above this gets a note that gives the reason.
# Tuned: several times what float16 costs a sound model, and less than 8 bits do.
LARGE_CONVERSION_ERROR = 0.01

# That reason names a site whose result drifts this many times as far as what it reads.
# Tuned.
MAGNIFYING_FACTOR = 10

# What saturation takes from a site is estimated to within this factor.
# Tuned: the estimate is from a sample of the products, and leaves out the bias and the activation.
SATURATION_ESTIMATE_FACTOR = 4

# A default session may take a site this many times its own error from its result, unless it saturates.
# The same holds for the model as a whole.
# Tuned: a fused kernel may quantise an activation that the graph leaves in float.
DEPLOYED_SITE_MARGIN = 4

# Such sites are only a note if they leave the outputs' error within this factor of that from rounding.
# Tuned: rounding in another order changes the end-to-end error of a quantised ResNet-50 by about a tenth.
DEPLOYED_MAX_GROWTH = 1.2

# Impacts are measured for every site that is wrong, and for this many others, since each takes a run.
# Tuned.
MAX_RANKED_SITES = 256

# --- Aligning two graphs: align/. A pair that is missed makes a site larger, and a false one is undone.

# Two tensors are twins on their values alone up to this gap.
# Tuned: a hundred times a float32 MatMul's rounding.
TWIN_MAX_GAP = 1e-4

# The same at reduced precision, in units.
# Tuned.
TWIN_MAX_GAP_UNITS = 16

# Beyond this gap, values say nothing about a pair.
# Tuned.
RELATED_MAX_GAP = 0.3

# Options whose gaps are within this factor of the best are told apart by name and place.
# Tuned.
TWIN_TIE_FACTOR = 2

# So are options whose gaps differ by less than this.
# Tuned: about one ulp of float32.
TWIN_TIE_GAP = 1e-7

# A gap must be this many times smaller to outweigh a name, a place or an unchanged layout.
# A site's error must be as many times its drift to put the pairs before it in doubt. Tuned.
STANDS_OUT_FACTOR = 4

# A site whose error is below this says nothing against the pairs before it.
# Derived: a tenth of the gap at which tensors are paired.
SITE_ROUNDING_ERROR = TWIN_MAX_GAP / 10

# A site at reduced precision that is this many units off may hide a pair that was missed.
# Tuned.
FAR_OFF_UNITS = 64

# Pairs are refined in at most this many further walks.
# Tuned.
MAX_WALKS = 8

# The search for a missed pair tries this many of a site's tensors.
# Tuned.
MISSED_PAIR_TENSORS = 12

# It takes each for this many of the original's.
# Tuned.
MISSED_PAIR_OPTIONS = 6

# It looks this many nodes ahead to see whether they agree again.
# Tuned.
MISSED_PAIR_LOOKAHEAD = 10

# The search for false pairs ends once this many wrong sites in a row have stayed wrong. Each takes seconds.
# Tuned: the conversion then fails anyway.
FALSE_PAIR_MAX_FAILURES = 4

# Two tensors are told apart by this many of their elements.
# Derived: a gap is then known to 1 / sqrt(2 * 512), about 3%.
GAP_SAMPLE_ELEMENTS = 512

# A twin is looked for among this many nodes downstream.
# Derived: twice the largest site, to leave room for shape arithmetic.
TWIN_SEARCH_NODES = 2 * SITE_MAX_NODES

# The body of a loop is aligned over this many iterations.
# Derived: the first often starts from a state of zeros, which hides wrong weights, and the second does not.
ALIGNED_ITERATIONS = 2

# A quantised weight counts as changed, in the wording of a cause, beyond this gap.
# Tuned.
QUANTIZED_WEIGHT_MAX_GAP = 0.25

# A cause names a factor between two tensors if it leaves less than this share of their difference.
# Tuned.
FACTOR_MAX_REMAINDER = 0.25

# --- An export of a PyTorch module: align/export/, judge/sites/exported.py, localize/export/. Its errors are those of
# numerics/differences.py: the rms and the worst, of each element against its own size plus a typical one.

# A tensor of the file is one of the module's if, made from the same inputs, it is within this many units in rms.
# Tuned: two libraries' products and norms mostly are, and a factor of 1 + 3e-6 is not. A pair beyond it needs a proof.
EXPORT_PAIR_UNITS = 8

# ... and the worst element may be this many times as far off as the rms.
# Tuned: among a million normal errors the worst is 5 deviations, and rows of other sizes triple that.
EXPORT_WORST_OVER_RMS = 16

# A site is another function if it is further from the module's float64 result than this many times PyTorch is itself.
# Tuned.
EXPORT_OWN_ERROR_FACTOR = 4

# ... and further than this many units.
# Derived: twice as far as a pair can be, so that two tensors that were paired by chance make no finding.
EXPORT_SAME_UNITS = 2 * EXPORT_PAIR_UNITS

# PyTorch's own error in an element is a step of the function, and no rounding, beyond this many units.
# Tuned: 0.4% in float32.
EXPORT_STEP_UNITS = 2**16

# A pair is proved by one of this many ops that follow it, not counting those that only move elements.
# Tuned.
EXPORT_PROOF_OPS = 4

# After this many of the module's ops in a row with no pair, a large fault is looked for among them.
# Tuned: more than a fused attention or a folded block replaces.
EXPORT_LOST_OPS = 12

# A finding stands for all submodules whose weights differ, if they are more than this many.
# Tuned: one or two were edited, and more come from another checkpoint.
EXPORT_MAX_WEIGHT_FINDINGS = 3

# Python may branch on a size, so an axis is also tried at up to this many times its size in the example.
# Tuned: from the usual example of 8 to 16 tokens, that passes windows and blocks of 512.
EXPORT_MAX_GROWTH = 64

# ... as long as the file's tensors then take no more than this many bytes together.
# Tuned: about a second on one core.
EXPORT_GROWN_BYTES = 256 << 20

# --- The bound of a sum: numerics/summation.py

# Adding K terms one at a time, the least accurate order in use, errs by sqrt(K) times this share of their norm.
# Measured by benchmarks/thresholds.py: the half-width of a uniform draw with the same deviation, to one digit.
SUM_NOISE_OF_NORM = 0.5

# Terms of one sign add sqrt(K) times this share of the result.
# Measured by benchmarks/thresholds.py: likewise.
SUM_NOISE_OF_RESULT = 0.4

# The bound is this many times that half-width.
# Derived: about 8 standard deviations, which chance does not reach in any tensor that fits into memory.
SUM_BOUND_WIDTHS = 5

# It also allows this many units of the sum of the terms' sizes, for a few large terms.
# Tuned.
SUM_BOUND_UNITS = 8

# Within published limits, a sum may err by this many times its bound.
# Tuned: the screen needs twice the bound, since the reference may use it up once.
SUM_LENIENT_FACTOR = 2

# But a narrow accumulator excuses at most this many units of the sum of the terms' sizes.
# Derived: 1.6% in float16, which with the result's own roundings stays below the 2% that must be found.
NARROW_SUM_MAX_UNITS = 32

# Terms build up before they cancel if this share of neighbours have the same sign.
# Tuned: random signs give 0.5.
SUM_SAME_SIGN_SHARE = 0.85

# Roundings are not independent if this share of neighbours are equal, and the worst case holds.
# Tuned.
SUM_REPEATED_SHARE = 0.25

# --- The search for inputs: search/

# A trial's tensors may take this many bytes together, as far as their shapes can be foreseen.
# Tuned: a six-layer encoder at its longest sequence just fits.
SEARCH_MAX_BYTES = 1 << 30

# An input whose values are sizes or trip counts grows to this at most.
# Tuned.
SEARCH_MAX_COUNT = 4096

# A trial is judged node by node if the outputs part this many times as far as on the sample that it came from.
# Tuned.
SEARCH_GAP_FACTOR = 4.0

# ... and by more than this.
# Derived: the smallest factor that the judges find in float32.
SEARCH_MIN_GAP = 1e-5

# A searched sample shows a site's fault if that moves an output by more than this many roundings of float32,
# and, up to an impact of SEARCH_MIN_GAP, by clearly more than as many roundings of the site's result do.
# Derived: one rounding on each side, and as much again for what follows the site.
WITNESS_MIN_UNITS = 4

# The search starts from at most this many samples and trials that open a branch.
# Tuned.
SEARCH_MAX_STARTS = 12

# A value is on one side of a bound if it is beyond it by this share of the bound.
# Derived: 16 steps of an 8-bit code, so that no narrow type hides which side it is on.
EDGE_MARGIN = 2.0**-4

# A constant that is added counts as an epsilon up to this size.
# Tuned: frameworks use 1e-3 at most.
EPSILON_MAX = 1e-2

# A ladder of scales or shifts is left once a rung is this many times as far from the aim as the one before.
# Tuned.
RECEDING_FACTOR = 2.0

# An element follows an input's if their correlation over eight runs is within this of 1.
# Derived: float16 rounding gives 1e-6, and about one unrelated pair in 1e14 comes this close.
TRACING_MAX_MISFIT = 1e-5

# At most this many elements are set to a value that an aim needs.
# Tuned.
PLANTED_ELEMENTS = 16

# A trial for a tree ensemble has at most this many rows,
# Tuned.
TREE_TRIAL_ROWS = 4096

# and this many features in all.
# Tuned.
TREE_TRIAL_ELEMENTS = 1 << 21

# An ensemble gets at most this many trials,
# Tuned.
TREE_TRIALS = 8

# or this many if the number of rows is fixed.
# Tuned.
TREE_TRIALS_OF_FIXED_SIZE = 2048

# A wrong result in a batch is the batch's own if batch and lone region each repeat their result this many times.
# Derived: a fault that shows at random then passes for that once in 500 times at most.
BATCH_REPEATS = 4

# --- Explaining a finding: localize/, jobs/

# A fault is flaky unless it comes back in each of this many runs.
# Tuned.
FLAKY_REPEATS = 3

# A workaround for a flaky fault must hold in this many times the attempts that it takes to see the fault.
# Tuned: one that shows in a third of all runs then fakes a workaround once in 17,000 times.
FLAKY_CONFIRMATIONS = 4

# The search for a remedy aims at this share of --max-error, since quantising again rounds differently.
# Measured by benchmarks/compare.py: the predicted error beside that of the real quantiser.
REMEDY_HEADROOM = 0.92

# Once a remedy is found, this many of its sites are tried for removal.
# Tuned.
REMEDY_MAX_REMOVALS = 16

# A known fault is worse once its relative error is this many times that in the baseline.
# Tuned: other inputs or weights must stay below it, and a further wrong digit above.
BASELINE_ERROR_FACTOR = 3.0

# Beside a known NaN, infinity or zero, the other elements may have this relative error and be no worse.
# Derived: their error is rounding, which varies by machine, and this is about 100 roundings of float32.
BASELINE_SPECIAL_MIN_ERROR = 1e-5

# A known miss of --max-error or of a gate is worse from this factor on. Its user has asked for less already.
# Tuned.
BASELINE_LIMIT_FACTOR = 1.25

# The condition of a group of failing cases has at most this many traits.
# Tuned.
CONDITION_MAX_TRAITS = 3

# A trait counts only if this many failing cases have it. Fewer have something in common by chance.
# Tuned.
CONDITION_MIN_CASES = 3

# A trait must tell failures from passes by this information gain, in nats.
# Derived: an op has some 50 traits to choose from, and ln 50 is about 4.
CONDITION_MIN_GAIN = 4.0

# Failures are a fault of the backend as a whole if this many ops have them, and at least half of all.
# Tuned.
BACKEND_WIDE_MIN_OPS = 10
