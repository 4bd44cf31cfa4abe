"""A planner with two workers. Only a worker sees a page, and the workers have their own policy."""

from agentrl_jax.envs import Environment, Role

ROLES = {
    "planner": Role(instruction="Plan.", max_tokens=8),
    "worker": Role(instruction="Report.", max_tokens=12, policy="worker"),
}


def solve(task, team):
    plan = team.ask("planner", task.question)

    def read(page):
        report = team.ask("worker", f"{page}\nTopic: {plan.text}")
        return report.text

    reports = team.together(read, task.columns["pages"].values())
    answer = team.ask("planner", "\n".join(reports), after=plan)
    return float(answer.text in task.answers)


env = Environment(program=solve, roles=ROLES)
