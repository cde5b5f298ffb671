"""An elastic worker that runs LocalSGD."""

from tests.optim.local_sgd.runs import backward, build
from tests.support import fleet as elastic


class Worker(elastic.Worker):
    def __init__(self, group, seed, **options):
        super().__init__(group, seed)
        is_founder = group.is_member
        self.params, self.optimizer = build(group, seed=0 if is_founder else seed, **options)

    def step(self):
        backward(self.params, self.seed, self.steps)
        self.before_step(self.steps)
        self.optimizer.step()
        self.voters[self.steps - 1] = [member.number for member in self.group.members]
        self.after_step(self.steps - 1)
