"""Secrets come from a moto server, with made-up keys and no look-up of instance metadata."""

import json
import os
import signal
import subprocess
import urllib.error

import boto3
import pytest
from botocore.config import Config
from moto.server import ThreadedMotoServer

from conftest import call, eventually

KEYS = {"AWS_ACCESS_KEY_ID": "made-up", "AWS_SECRET_ACCESS_KEY": "made-up-too"}


@pytest.fixture(scope="module")
def aws():
    server = ThreadedMotoServer("127.0.0.1", 0)
    server.start()
    url = "http://{}:{}".format(*server.get_host_and_port())
    keys = {name.lower(): value for name, value in KEYS.items()}
    client = boto3.client("secretsmanager", "eu-west-1", endpoint_url=url, config=Config(proxies={}), **keys)
    yield client, {**KEYS, "AWS_ENDPOINT_URL": url, "AWS_EC2_METADATA_DISABLED": "true"}
    server.stop()


def test_settings_and_the_access_file_take_secrets_and_a_reload_takes_the_new_one(aws, start, tmp_path):
    secrets, env = aws
    whole = secrets.create_secret(Name="admin", SecretString="hush")["ARN"]
    fields = secrets.create_secret(Name="desks", SecretString=json.dumps({"a": "first"}))["ARN"]
    rule = "[[rule]]\nuser='a'\ntopic='fx'\nactions=['publish']\neffect='allow'\n"
    (tmp_path / "access.toml").write_text(f"[[user]]\nname='a'\ntoken='{fields}[a]'\n{rule}")
    broker = start(f"eventmesh.admin.token={whole}", "millrace.access.file=access.toml", env=env)
    assert "READY" in call(f"{broker.admin}/admin/ready", headers={"authorization": "Bearer hush"})
    broker.publish("fx", {"authorization": "Bearer first"})

    secrets.put_secret_value(SecretId=fields, SecretString=json.dumps({"a": "second"}))
    broker.process.send_signal(signal.SIGHUP)
    eventually(lambda: "reloaded" in broker.log.read_text())
    broker.publish("fx", {"authorization": "Bearer second"})
    with pytest.raises(urllib.error.HTTPError, match="401"):
        broker.publish("fx", {"authorization": "Bearer first"})


def test_what_is_missing_is_an_error_that_shows_no_secret(aws):
    secrets, env = aws
    plain = secrets.create_secret(Name="plain", SecretString="hush")["ARN"]
    fields = secrets.create_secret(Name="fields", SecretString=json.dumps({"a": "hush"}))["ARN"]
    for value, code, says in [
        (f"{fields}[a]", 0, "millrace.group.suffix=********"),
        (f"{fields}[b]", 2, 'no field "b"'),
        (f"{plain}[a]", 2, "not JSON"),
        (plain.replace("plain", "absent"), 2, "ResourceNotFoundException"),
    ]:
        command = [os.environ["MILLRACE"], "config", f"-Dmillrace.group.suffix={value}"]
        run = subprocess.run(command, env=env, text=True, capture_output=True)
        printed = run.stdout + run.stderr
        assert run.returncode == code and says in printed and "hush" not in printed, printed
