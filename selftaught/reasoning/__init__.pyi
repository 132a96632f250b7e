from .code.sandbox import Sandbox as Sandbox
from .policy.generation import Batched as Batched
from .policy.generation import Completion as Completion
from .policy.generation import Generator as Generator
from .policy.generation import Request as Request
from .policy.model import Lora as Lora
from .selfplay.tasks import TaskCounts as TaskCounts
