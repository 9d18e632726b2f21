"""What the notebook asks of a worker, and what it replies.

The names of operations and fields are those of every release, so that a notebook can still pull
variables from workers that were kept running through an upgrade.
"""

from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from hvdnb.errors import ClusterError, UsageError
from hvdnb.protocol.rescue import Packing
from hvdnb.system.memory_files import MemoryFile

# The types of the Jupyter messages that carry them.
REQUEST, REPLY = "hvdnb_request", "hvdnb_reply"

Reply = TypeVar("Reply")


class Done(Struct):
    """The reply to a request that has no result."""


class Failure(Struct, omit_defaults=True):
    """In place of a reply: a message for the user, or the traceback of a fault in hvdnb."""

    refused: str | None = None
    crashed: str | None = None


class WorkerInfo(Struct):
    """A worker's place and software, and the job that it is in."""

    rank: int
    size: int
    local_rank: int
    notes: list[str]
    keras: str | msgspec.UnsetType | None = msgspec.UNSET
    job: str | None = None
    is_in_trial: bool = False


class Stack(Struct):
    """Where a worker's main thread is."""

    busy: bool
    in_tensorflow: bool
    stack: str
    # Whether it writes a checkpoint, which an interrupt waits for.
    is_saving: bool = False
    # While the rank is inside a transfer: what its host's network has carried in all.
    network_bytes: int = 0


class Names(Struct):
    """The variables or attributes that complete a text."""

    names: list[str]


class YesOrNo(Struct):
    """The reply to a question."""

    answer: bool


class Text(Struct):
    """The value of an expression, as it prints."""

    text: str


class KeptError(Struct):
    """The last error, whose frames the worker still has. Without one, `summary` is empty."""

    summary: str = ""
    follows_on: bool = False
    raised_at: float = 0.0


class Timeline(Struct):
    """One rank's recording of a cell: totals in seconds, and spans in nanoseconds."""

    seconds: float
    waiting: float
    communicating: float
    spans: list[tuple[str, int, int]]
    phases: list[tuple[str, int, int]]
    is_cut_short: bool
    sees_collectives: bool
    input: float = 0.0


class Request(Struct, Generic[Reply], omit_defaults=True):
    """Something that a worker is asked to do, or to tell."""

    operation: ClassVar[str]
    reply_type: ClassVar[type] = Done
    # Whether it is answered also while the worker runs a job.
    is_urgent: ClassVar[bool] = False


class Hello(Request[WorkerInfo]):
    """Also makes the worker publish a `Greeting`."""

    operation, reply_type, is_urgent = "hello", WorkerInfo, True


class Where(Request[Stack]):
    """For `%hvd where`, and to see which ranks an interrupt has not reached."""

    operation, reply_type, is_urgent = "where", Stack, True


class Complete(Request[Names]):
    """For tab completion."""

    operation, reply_type, is_urgent = "complete", Names, True
    text: str


class FlushLog(Request[Done]):
    """Before the rank's log is read."""

    operation, is_urgent = "flush_log", True


class StayAwake(Request[Done]):
    """For the rank that counts `--idle-timeout`, while only other ranks have trials."""

    operation, is_urgent = "stay_awake", True


class Interrupt(Request[Done]):
    """Stops the job with this id, also if that has not arrived yet."""

    operation, is_urgent = "interrupt", True
    job: str


class Answer(Request[Done]):
    """To the question of an `Asking` event. None says that nobody is there."""

    operation, is_urgent = "answer", True
    serial: int
    text: str | None


class LastError(Request[KeptError]):
    """Before `%hvd debug` chooses a rank."""

    operation, reply_type, is_urgent = "last_error", KeptError, True


class Evaluate(Request[Text]):
    """An expression, in the frame of the function `place` if the rank is inside that."""

    operation, reply_type, is_urgent = "evaluate", Text, True
    expression: str
    place: str


class Rescue(Request[Done]):
    """Begins to pack all variables. With `halts`, the running job is brought to rest for good."""

    operation, is_urgent = "rescue", True
    halts: bool


class RescueState(Request[Packing]):
    """How far that has come."""

    operation, reply_type, is_urgent = "rescue_state", Packing, True


class FetchRescued(Request[memoryview]):
    """One piece of a part that was packed."""

    operation, reply_type, is_urgent = "fetch_rescued", memoryview, True
    part: str
    offset: int
    size: int


class Reaches(Request[YesOrNo]):
    """Whether the worker can open this shared memory."""

    operation, reply_type = "reaches", YesOrNo
    way: MemoryFile


class Upload(Request[Done]):
    """One piece of the next job's input. The first comes with the sizes of all parts."""

    operation = "upload"
    offset: int
    sizes: list[int] | None
    # The memory, slot and length. Without them, the piece is the message's buffer.
    shared: tuple[MemoryFile, int, int] | None = None


class Download(Request[memoryview]):
    """One piece of the last job's result."""

    operation, reply_type = "download", memoryview
    part: int
    offset: int


class Discard(Request[Done]):
    """Frees what was uploaded, or is left to download."""

    operation = "discard"


class FetchTimeline(Request[Timeline]):
    """For the last cell, if it was recorded."""

    operation, reply_type = "timeline", Timeline


class Surroundings(NamedTuple):
    """What a worker takes over from the notebook before each job."""

    folder: str
    import_path: list[str]
    reloads_modules: bool


class SyncedFile(NamedTuple):
    """One file of `--sync`, by its path on the notebook's host."""

    path: str
    # None once it has been deleted.
    content: bytes | None
    mode: int


class JobRequest(Request[Done], tag_field="task", kw_only=True):
    """Goes to all ranks, since all begin and end a job together. Only `ranks` do its work.

    A trial alone goes only to its ranks.
    """

    operation = "job"
    job: str
    ranks: list[int]
    notebook: Surroundings
    # Of the parts that were uploaded to rank 0, for all ranks.
    sizes: list[int] | None
    # Whether the notebook and all workers have one version of Keras.
    same_keras: bool = True
    # Whether someone may answer `input()` and the debugger.
    has_audience: bool = False


class RunCell(JobRequest, tag="cell"):
    """Runs source text. With `keep_value`, its last value is the result instead of being shown."""

    source: str
    # What tracebacks call it.
    name: str
    keep_value: bool
    timeline: bool = False


class Call(JobRequest, tag="call"):
    """Calls the uploaded function with the uploaded arguments."""

    # Whether it is hvdnb's own, after which the last error can still be debugged.
    is_internal: bool = False


class PostMortem(JobRequest, tag="post_mortem"):
    """Runs pdb on the last error."""


class BeginSweep(JobRequest, tag="begin_sweep"):
    """Keeps what each trial is to run: the uploaded function, or else this cell."""

    source: str = ""
    name: str = ""
    # The variables that are the result of a cell's trial.
    outputs: list[str] = []
    # The names that it sets.
    swept: list[str] = []


class RunTrial(JobRequest, tag="trial"):
    """One trial of the sweep that was begun."""

    number: int
    # Packed. None for a trial of Optuna's, which asks for them.
    params: list[bytes] | None
    # The name of its folder among the checkpoints.
    folder: str


class Push(JobRequest, tag="push"):
    """Defines the uploaded variables."""

    is_scatter: bool = False


class Pull(JobRequest, tag="pull"):
    """Makes these variables the result."""

    names: list[str]


_BY_OPERATION: dict[str, Any] = {kind.operation: kind for kind in Request.__subclasses__()}
_BY_OPERATION[JobRequest.operation] = (
    RunCell | Call | Push | Pull | PostMortem | BeginSweep | RunTrial
)


def encode_request(request: Request[Any]) -> dict[str, Any]:
    return {"operation": request.operation, "arguments": msgspec.to_builtins(request)}


def decode_request(content: dict[str, Any]) -> Request[Any]:
    return msgspec.convert(content["arguments"], _BY_OPERATION[content["operation"]])


def encode_reply(reply: Struct | memoryview) -> tuple[dict[str, Any], list[memoryview]]:
    """A message's content and buffers."""
    if isinstance(reply, memoryview):
        return {}, [reply]
    return msgspec.to_builtins(reply), []


def decode_reply(request: Request[Reply], content: Any, buffers: list[Any]) -> Reply:
    """Raises if it is a `Failure`."""
    try:
        failure = msgspec.convert(content, Failure)
        if failure.refused is not None:
            raise UsageError(failure.refused)
        if failure.crashed is not None:
            raise ClusterError(f"A worker failed inside hvdnb:\n{failure.crashed}")
        if request.reply_type is memoryview:
            return buffers[0]
        return msgspec.convert(content, request.reply_type)
    except msgspec.ValidationError as error:
        raise ClusterError(
            f"A worker's reply cannot be read ({error}). Use one release of hvdnb on both sides."
        ) from None
