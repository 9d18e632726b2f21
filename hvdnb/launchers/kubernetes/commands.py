"""The only module that runs `kubectl`, or OpenShift's `oc`, which takes the same arguments."""

import json
import re
import shutil
import subprocess

from hvdnb.errors import ClusterError
from hvdnb.launchers.kubernetes.manifests import CLUSTER_LABEL, Manifest

TOO_OLD = "hvdnb needs Kubernetes 1.29 or newer. Choose another cluster with KUBECONFIG."
# kubectl's own --request-timeout makes it ignore a pod's service account.
_ANSWER_SECONDS = 30
_LOG_LINES = 15
# The first match wins.
_REMEDIES = {
    r"Forbidden.* cannot \w+ resource": (
        "Ask an administrator for hvdnb's Role (containers/role.yaml) in this namespace, or "
        "choose another with --namespace."
    ),
    r"Unauthorized|must be logged in|provide credentials": "Log in again, as with `oc login`.",
    r'namespaces "\S+" not found': "Check --namespace.",
    r'unknown field "spec.backoffLimitPerIndex"': TOO_OLD,
    r"BadRequest|is invalid|error validating": "Correct --pod-template; --dry-run shows the Job.",
    r"denied the request|Forbidden": "Change the pod to suit, with --pod-template.",
}
_UNREACHED = "Check that `{0} get pods` works here, and that KUBECONFIG names the right cluster."


class Refused(ClusterError):
    """Asking again would not help."""


class Kubectl:
    """Calls kubectl, in one namespace."""

    def __init__(self, namespace: str | None) -> None:
        # Without one, the current context's applies.
        self.namespace = namespace

    def create(self, manifest: Manifest, rehearsal: bool = False) -> Manifest:
        """On standard input, since other users can read a command line."""
        words = ["create", "--filename=-", "--output=json"]
        if rehearsal:
            words.append("--dry-run=server")
        return json.loads(self._run(*words, input=json.dumps(manifest)))

    def job(self, name: str) -> Manifest | None:
        found = self._run("get", "jobs.batch", name, "--ignore-not-found", "--output=json")
        return json.loads(found or "null")

    def pods(self, job: str) -> list[Manifest]:
        return self._list("pods", f"--selector={CLUSTER_LABEL}={job}")

    def events(self, subject: Manifest) -> list[Manifest]:
        uid = subject["metadata"]["uid"]
        return self._list("events", f"--field-selector=involvedObject.uid={uid}")

    def last_words(self, pod: Manifest, container: str) -> str:
        options = [f"--container={container}", f"--tail={_LOG_LINES}"]
        try:
            return self._run("logs", pod["metadata"]["name"], *options).strip()[-2000:]
        except ClusterError as error:
            return str(error)

    def set_deadline(self, job: str, seconds: int | None) -> None:
        patch = json.dumps({"spec": {"activeDeadlineSeconds": seconds}})
        self._run("patch", "jobs.batch", job, "--type=merge", f"--patch={patch}")

    def delete(self, job: str) -> None:
        """Returns at once. The Job itself stays until its pods have gone."""
        options = ["--cascade=foreground", "--wait=false", "--ignore-not-found"]
        # The user's kuberc may have it ask first.
        self._run("delete", "jobs.batch", job, *options, input="y\n")

    def _list(self, kind: str, selector: str) -> list[Manifest]:
        return json.loads(self._run("get", kind, selector, "--output=json"))["items"]

    def _run(self, *words: str, input: str = "") -> str:
        program = next(filter(shutil.which, ("kubectl", "oc")), None)
        if program is None:
            raise Refused("Neither kubectl nor oc is on PATH. Install one where the notebook runs.")
        namespace = [f"--namespace={self.namespace}"] if self.namespace else []
        try:
            done = subprocess.run(
                [program, *words, *namespace],
                input=input,
                capture_output=True,
                errors="replace",
                timeout=_ANSWER_SECONDS,
            )
        except OSError as error:
            raise Refused(f"{program} cannot be run ({error.strerror}). Install it anew.") from None
        except subprocess.TimeoutExpired:
            raise ClusterError(
                f"`{program} {words[0]}` got no answer within {_ANSWER_SECONDS} s. "
                + _UNREACHED.format(program)
            ) from None
        if done.returncode:
            raise _failure(program, words[0], done.stderr)
        return done.stdout


def _failure(program: str, verb: str, last_output: str) -> ClusterError:
    # Its log lines, such as `E0101 12:00:00.000000 ...`, repeat the message.
    words = re.sub(r"(?m)^[EWI]\d{4} .*\n", "", last_output).strip()[-2000:]
    message = f"`{program} {verb}` failed:\n{words}\n"
    for pattern, remedy in _REMEDIES.items():
        if re.search(pattern, words):
            return Refused(message + remedy)
    return ClusterError(message + _UNREACHED.format(program))
