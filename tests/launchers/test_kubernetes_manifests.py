"""What Kubernetes is asked for, and what is made of states that the test bed cannot produce."""

import json
import re
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml
from machines import machine

import hvdnb
from hvdnb import UsageError
from hvdnb.config.spec import ClusterSpec
from hvdnb.coordinator.preview import preview_placements
from hvdnb.launchers.choice import choose_launcher
from hvdnb.launchers.kubernetes.manifests import agents_job, pod_sizes, worker_pod
from hvdnb.launchers.kubernetes.states import job_standing, pod_standing
from hvdnb.placement.layout import place

TEMPLATE = """\
kind: Pod
metadata: {name: mine, labels: {team: a}}
spec:
  nodeSelector: {zone: a, disk: hdd}
  securityContext: {runAsUser: 1234}
  volumes: [{name: own, persistentVolumeClaim: {claimName: data}}]
  containers:
    - image: from/template
      env:
      resources: {limits: {cpu: 2500m, memory: 1Gi, nvidia.com/gpu: 2}}
"""


def spec(**options):
    return ClusterSpec.from_options({"image": "a/b:1"} | options)


def test_options_win_over_the_template_and_the_template_over_defaults(tmp_path):
    path = tmp_path / "pod.yaml"
    path.write_bytes(b"\xef\xbb\xbf" + TEMPLATE.replace("\n", "\r\n").encode())
    volumes = ["data:/a:ro", "more:/b/"]
    options = spec(
        image=None, pod_template=path, pod_memory="8GB", node_selector="disk=ssd", volume=volumes
    )
    path.unlink()  # The pods read the options again, and have no such file.
    assert ClusterSpec.from_options(json.loads(json.dumps(asdict(options)))) == options
    template = worker_pod(options)
    assert worker_pod(options) == template
    pod, (container,) = template["spec"], template["spec"]["containers"]
    assert template["metadata"]["labels"] == {"team": "a", "sidecar.istio.io/inject": "false"}
    assert template["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] == "true"
    assert pod["nodeSelector"] == {"zone": "a", "disk": "ssd"}
    assert pod["securityContext"]["runAsUser"] == 1234 and container["image"] == "from/template"
    assert container["resources"] == {
        "limits": {"cpu": "2500m", "memory": "8Gi", "nvidia.com/gpu": 2},
        "requests": {"memory": "8Gi"},
    }
    mounts = {mount["mountPath"]: mount for mount in container["volumeMounts"]}
    assert list(mounts) == ["/a", "/b", "/dev/shm"] and len(pod["volumes"]) == 3
    assert mounts["/a"] == {"name": "own", "mountPath": "/a", "readOnly": True}
    assert pod_sizes(options) == [2]


def test_a_dry_run_prints_only_the_manifests_and_no_secret(capsys):
    options = {"image": "a/b:1", "workers": 3, "namespace": "n", "python": "/$(HOME)/python"}
    hvdnb.Cluster(**options, env="TOKEN=hush", dry_run=True).start()
    text = capsys.readouterr().out
    job, secret = yaml.safe_load_all(text)
    assert job == agents_job(spec(**options), job["metadata"]["name"])
    assert job["spec"]["template"]["spec"]["containers"][0]["command"][0] == "/$$(HOME)/python"
    assert secret["metadata"]["ownerReferences"][0]["name"] == job["metadata"]["name"]
    assert secret["stringData"] == {"ticket": "..."}
    assert "hush" not in text and "runAsUser" not in text


@pytest.mark.parametrize(
    ("options", "sizes", "cpus"),
    [
        ({}, [1], "1"),
        ({"workers": 3, "threads": 4}, [1, 1, 1], "4"),
        ({"workers": 5, "per_node": 2}, [2, 2, 1], "2"),
        ({"workers": 8, "pod_gpus": 4, "pod_cpus": "500m"}, [4, 4], "0.5"),
        ({"workers": 1, "pod_gpus": 4}, [1], "1"),
    ],
)
def test_workers_are_shared_out_among_pods(options, sizes, cpus):
    assert pod_sizes(spec(**options)) == sizes
    container = worker_pod(spec(**options))["spec"]["containers"][0]
    assert container["resources"]["requests"]["cpu"] == cpus
    placements = preview_placements(spec(**options))
    assert len(placements) == sum(sizes)
    assert all(bool(placement.gpu) == ("pod_gpus" in options) for placement in placements)


@pytest.mark.parametrize(("pod_cpus", "is_pinned"), [(4, False), (64, True)])
def test_workers_are_pinned_only_to_cores_that_their_pod_has_to_itself(pod_cpus, is_pinned):
    options, node = spec(per_node=2, pod_cpus=pod_cpus), machine(1, 8)
    launcher = choose_launcher(options, Path())
    first, second = place([(launcher.assumed_hosts()[0], launcher.usable("pod", node))], options)
    assert set(first.cpus).isdisjoint(second.cpus) == is_pinned
    assert first.threads == (4 if is_pinned else 2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"image": None, "launcher": "kubernetes"}, "Add --image"),
        ({"image": "docker://a"}, "REGISTRY/NAME:TAG"),
        ({"launcher": "local"}, "--image needs --launcher kubernetes"),
        ({"nodes": 2}, "--nodes is for Slurm, and --image for Kubernetes"),
        ({"cpus": "4"}, "--pod-cpus"),
        ({"gpus": "1"}, "--pod-gpus"),
        ({"namespace": "--all"}, "is not a namespace"),
        ({"pod_cpus": "1,5"}, "like 4, 0.5 or 500m"),
        ({"pod_memory": "16"}, "like 8Gi"),
        ({"node_selector": "gpu"}, "KEY=VALUE"),
        ({"volume": "/data:/data"}, "PersistentVolumeClaim"),
    ],
)
def test_options_that_cannot_work_are_refused(options, words):
    with pytest.raises(UsageError, match=words):
        choose_launcher(spec(**options), Path()).assumed_hosts()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "holds 0 documents"),
        ("spec: {}\n---\nspec: {}", "holds 2 documents"),
        ("spec:\n\tvolumes: []", "line 2"),
        ("kind: Deployment", "kind is 'Deployment'"),
        ("containers: []", "'containers' is out of place"),
        ("spec: {containers: {image: a}}", "spec.containers has to hold a list"),
        ("spec: {containers: [{resources: 2}]}", "spec.containers[0].resources has to hold"),
        ("spec: {containers: [{name: a}, {name: b}]}", "initContainers"),
        ("spec: {containers: [{command: [sleep]}]}", "Remove `command`"),
    ],
)
def test_a_faulty_template_is_named(tmp_path, text, words):
    (tmp_path / "pod.yaml").write_text(text)
    with pytest.raises(UsageError, match=f"--pod-template: .*pod.yaml.*{re.escape(words)}"):
        spec(pod_template=tmp_path / "pod.yaml")


def test_a_profile_finds_its_template_and_yields_to_another_launcher(tmp_path, monkeypatch):
    (tmp_path / "pod.yaml").write_text(TEMPLATE)
    (tmp_path / "hvdnb.toml").write_text('[profiles.p]\npod-template = "pod.yaml"\nvolume = "a:/a"')
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    assert spec(image=None, profile="p", volume="b:/b").volume == ("a:/a", "b:/b")
    assert not spec(image=None, profile="p", launcher="local").uses_kubernetes


def pod(phase, **status):
    return {"metadata": {}, "spec": {"nodeName": "a"}, "status": {"phase": phase, **status}}


def event(reason, second):
    return {"reason": reason, "message": "why", "lastTimestamp": f"2025-01-01T00:00:0{second}Z"}


def test_a_pull_and_a_queue_hold_nothing_up_and_an_eviction_is_named():
    events = [event("Pulling", 2), event("FailedMount", 1), event("DNSConfigForming", 3)]
    assert pod_standing(pod("Pending"), events)[:2] == ("coming", "Pulling the image")
    assert pod_standing(pod("Pending"), events[1:]).outlook == "blocked"
    assert job_standing({"spec": {"suspend": True}, "status": {}}, [])[:2] == ("coming", "Queued")
    preempted = {"type": "DisruptionTarget", "status": "True", "message": "preempting"}
    assert pod_standing(pod("Running", conditions=[preempted])).cause == "was evicted: preempting"
    assert (
        "low on disk" in pod_standing(pod("Failed", reason="Evicted", message="low on disk")).cause
    )


@pytest.mark.parametrize("reason", ["OOMKilled", "Error"])
def test_a_killed_container_counts_before_its_pods_phase_says_so(reason):
    ended = {"state": {"terminated": {"reason": reason, "exitCode": 137}}}
    killed = pod("Pending", containerStatuses=[ended]) | {"spec": {"containers": [{}]}}
    assert "ran out of memory" in pod_standing(killed).cause
