"""The alerting rules, against promtool and against the metrics that the broker has."""

import json
import re
import subprocess
from pathlib import Path

from conftest import call, free_port

RULES = Path(__file__).parent.parent / "conf" / "alerts.yml"


def test_promtool_takes_the_rules_and_fires_one(tmp_path):
    subprocess.run(["promtool", "check", "rules", RULES], check=True)
    series = [{"series": 'millrace_logs_full{instance="a"}', "values": "0 1 1"}]
    summary = "a refuses publishes until its disk has room."
    fired = {"exp_labels": {"instance": "a", "severity": "critical"}, "exp_annotations": {"summary": summary}}
    moments = [
        {"eval_time": time, "alertname": "MillraceDiskFull", "exp_alerts": alerts}
        for time, alerts in [("1m", []), ("2m", [fired])]
    ]
    tests = [{"interval": "1m", "input_series": series, "alert_rule_test": moments}]
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": tests}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], check=True)


def test_every_metric_in_the_rules_exists(start):
    nowhere = f"127.0.0.1:{free_port()}"
    cluster = ["eventmesh.meta.type=etcd", f"eventmesh.meta.addr={nowhere}", "millrace.cluster.secret=s"]
    broker = start("eventmesh.storage.type=kafka", f"kafka.bootstrap.servers={nowhere}", *cluster)
    named, exported = (
        set(re.findall(r"\b(?:millrace|eventmesh)_\w+", text))
        for text in (RULES.read_text(), call(f"{broker.admin}/metrics"))
    )
    assert len(named) > 10 and named <= exported
