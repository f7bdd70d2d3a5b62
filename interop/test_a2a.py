"""The official A2A client, against the gateway and the echo agent of the examples."""

import asyncio
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
from a2a.types import (
    CancelTaskRequest,
    GetTaskRequest,
    ListTasksRequest,
    Message,
    Part,
    Role,
    SendMessageRequest,
    TaskNotCancelableError,
    TaskNotFoundError,
    TaskState,
)

from conftest import TIMEOUT, call

ECHO = Path(__file__).parent.parent / "examples" / "echo_agent.py"


@pytest.fixture
def broker(start):
    broker = start("eventmesh.a2a.enabled=true", "eventmesh.a2a.port=0", "eventmesh.a2a.token=gate")
    with subprocess.Popen([sys.executable, ECHO, broker.traffic], stdout=subprocess.PIPE, env={}) as agent:
        assert agent.stdout.readline()
        yield broker
        agent.kill()


def converse(broker, agent, streaming, script):
    async def run():
        headers = {"authorization": "Bearer gate"}
        async with httpx.AsyncClient(headers=headers, timeout=TIMEOUT, trust_env=False) as http:
            card = await A2ACardResolver(http, f"{broker.gateway}/a2a/agents/{agent}").get_agent_card()
            assert card.name == agent and card.capabilities.streaming and "bearer" in card.security_schemes
            await script(ClientFactory(ClientConfig(httpx_client=http, streaming=streaming)).create(card))

    asyncio.run(run())


def send(client, text):
    message = Message(message_id="m1", role=Role.ROLE_USER, parts=[Part(text=text)])
    return client.send_message(SendMessageRequest(message=message))


def test_send_get_and_list(broker):
    async def script(client):
        [answer] = [answer async for answer in send(client, 'a "pïng"')]
        assert answer.task.status.state == TaskState.TASK_STATE_COMPLETED
        assert answer.task.artifacts[0].parts[0].text == 'a "pïng"'
        assert await client.get_task(GetTaskRequest(id=answer.task.id)) == answer.task
        assert [task.id for task in (await client.list_tasks(ListTasksRequest())).tasks] == [answer.task.id]
        with pytest.raises(TaskNotCancelableError):
            await client.cancel_task(CancelTaskRequest(id=answer.task.id))
        with pytest.raises(TaskNotFoundError):
            await client.get_task(GetTaskRequest(id="nothing"))

    converse(broker, "echo", False, script)


def test_stream(broker):
    async def script(client):
        task, working, artifact, last = [update async for update in send(client, "ping")]
        assert task.task.status.state == TaskState.TASK_STATE_SUBMITTED
        assert working.status_update.status.message.parts[0].text == "echoing"
        assert artifact.artifact_update.artifact.parts[0].text == "ping"
        assert last.status_update.status.state == TaskState.TASK_STATE_COMPLETED

    converse(broker, "echo", True, script)


def test_a_cancel_ends_the_stream(broker):
    subscription = {"clientId": "mute", "topic": "a2a/v1/agent/request/mute", "mode": "BROADCAST"}
    call(f"{broker.traffic}/events/subscribe", subscription)

    async def script(client):
        updates = send(client, "ping")
        cancelled = await client.cancel_task(CancelTaskRequest(id=(await anext(updates)).task.id))
        assert cancelled.status.state == TaskState.TASK_STATE_CANCELED
        assert [update.status_update.status.state async for update in updates] == [TaskState.TASK_STATE_CANCELED]

    converse(broker, "mute", True, script)
