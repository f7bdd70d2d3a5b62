"""Prometheus and its promtool take the broker's /metrics."""

import json
import subprocess
import urllib.error

from conftest import call, eventually, free_port


def test_promtool_complains_only_of_eventmeshs_names(start):
    # With a backend, even one that is not there, the page has every metric.
    broker = start(
        "millrace.forward.to=kafka", "millrace.forward.topics=fx", f"kafka.bootstrap.servers=127.0.0.1:{free_port()}"
    )
    broker.publish("fx")
    page = call(f"{broker.admin}/metrics")
    check = subprocess.run(["promtool", "check", "metrics"], input=page, text=True, capture_output=True)
    complaints = (check.stdout + check.stderr).splitlines()
    assert "millrace_backend_up" in page and complaints
    assert [line for line in complaints if not line.startswith("eventmesh_")] == []


def test_prometheus_scrapes_with_the_admin_token(start, tmp_path):
    broker = start("eventmesh.admin.token=hush")
    broker.publish("fx")
    job = {
        "job_name": "millrace",
        "scrape_interval": "1s",
        "authorization": {"credentials": "hush"},
        "static_configs": [{"targets": [broker.admin.removeprefix("http://")]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", f"--web.listen-address={address}"]
    prometheus = subprocess.Popen(["prometheus", *flags], cwd=tmp_path)

    def query(expression):
        try:
            answer = json.loads(call(f"http://{address}/api/v1/query?query={expression}"))
        except urllib.error.URLError:
            return []
        return [float(row["value"][1]) for row in answer["data"]["result"]]

    try:
        assert eventually(lambda: query("eventmesh_publish_count")) == [1]
        [median] = query("histogram_quantile(0.5,millrace_publish_duration_seconds_bucket)")
        assert median > 0 and len(query("millrace_shard_busy_seconds_total")) == 2
    finally:
        prometheus.kill()
        prometheus.wait()
