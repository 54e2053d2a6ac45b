"""Checks the samples that a search adds, and keeps from each only what holds beyond its own inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from onnxcheck.backends.base import Value
from onnxcheck.backends.pair import Pair
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.plan import Step
from onnxcheck.inputs.samples import Sample
from onnxcheck.jobs.check.host import Host, HostError
from onnxcheck.jobs.check.regions import Refused, RegionChecker, Stop
from onnxcheck.jobs.check.sample_run import SampleRun
from onnxcheck.jobs.check.suspects import Suspects
from onnxcheck.jobs.check.whole_model import WholeModelStage
from onnxcheck.jobs.coverage import Coverage
from onnxcheck.jobs.ledger import Ledger
from onnxcheck.jobs.searching import Searched
from onnxcheck.jobs.settings import Settings
from onnxcheck.judge.judgement import Policy
from onnxcheck.judge.type_range import range_left_by_region
from onnxcheck.search.aims import Aim, aims_at_edges
from onnxcheck.search.scout import Side
from onnxcheck.search.trial import Strain, Trial
