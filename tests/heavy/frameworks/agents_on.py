"""One agent with a tool on each framework. It runs in an environment that has them all.

python agents_on.py FRAMEWORK < task.json
"""

import asyncio
import json
import os
import sys

os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
assert os.environ["OPENAI_BASE_URL"].startswith("http://127.0.0.1:")


def capital(country: str) -> str:
    """Finds a capital.

    Args:
        country: Its name.
    """
    return f"Paris, in {country}"


def agents_sdk(question, stream):
    import agents

    agent = agents.Agent(name="a", model="m", tools=[agents.function_tool(capital)])
    if not stream:
        return agents.Runner.run_sync(agent, question).final_output

    async def streamed():
        result = agents.Runner.run_streamed(agent, question)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return asyncio.run(streamed())


def langgraph(question, stream):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model="m", streaming=stream, max_tokens=200), [capital])
    return agent.invoke({"messages": [("user", question)]})["messages"][-1].content


def smolagents(question, stream):
    import smolagents

    tools = [smolagents.tool(capital)]
    model = smolagents.OpenAIServerModel("m")
    agent = smolagents.ToolCallingAgent(tools, model, verbosity_level=0, stream_outputs=stream)
    return agent.run(question)


if __name__ == "__main__":
    task = json.load(sys.stdin)
    answer = globals()[sys.argv[1]](task["question"], "stream" in sys.argv)
    print(f"\n{float(answer in task['answers'])}")  # smolagents leaves a streamed line open.
