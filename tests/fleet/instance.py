"""Running an instance's user data here, with its commands and metadata service replaced."""

import os
import signal
import subprocess
import sys
import threading
from base64 import b64decode
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from uv import find_uv_bin

# As much of the AWS CLI as the boot script uses, against the emulator.
AWS_CLI = """
import sys, boto3
arguments = [word for word in sys.argv[1:] if word != "--only-show-errors"]
match arguments:
    case ["s3", "cp", source, target] if source.startswith("s3://"):
        boto3.client("s3").download_file(*source[5:].split("/", 1), target)
    case ["s3", "cp", source, target]:
        boto3.client("s3").upload_file(source, *target[5:].split("/", 1))
    case ["autoscaling", "terminate-instance-in-auto-scaling-group", "--instance-id", instance,
          "--should-decrement-desired-capacity"]:
        boto3.client("autoscaling").terminate_instance_in_auto_scaling_group(
            InstanceId=instance, ShouldDecrementDesiredCapacity=True)
    case _:
        sys.exit(f"Unknown command: {arguments}")
"""


class Metadata(BaseHTTPRequestHandler):
    """IMDSv2 only: a request without the token is refused."""

    def do_PUT(self):
        valid = self.path == "/latest/api/token"
        self._answer(
            200 if valid and self.headers["X-aws-ec2-metadata-token-ttl-seconds"] else 400, "token"
        )

    def do_GET(self):
        value = self.server.values.get(self.path.removeprefix("/latest/meta-data/"))
        if self.headers["X-aws-ec2-metadata-token"] != "token":
            self._answer(401, "")
        else:
            self._answer(200 if value else 404, value or "")

    def _answer(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextmanager
def metadata_service(instance_id):
    """Yields its URL, and the values that it serves."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Metadata) as server:
        server.values = {"instance-id": instance_id}
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.values
        finally:
            server.shutdown()


def user_data_of(ec2, instance_id):
    reply = ec2.describe_instance_attribute(InstanceId=instance_id, Attribute="userData")
    return b64decode(reply["UserData"]["Value"]).decode()


@contextmanager
def booted(script, folder, metadata_url):
    """Yields the script's process. The host's commands only add a line to `folder/calls`."""
    commands = folder / "bin"
    commands.mkdir(parents=True)
    recorder = f'#!/bin/sh\necho "${{0##*/}} $*" >>{folder}/calls\n'
    stand_ins = dict.fromkeys(["shutdown", "poweroff", "systemctl", "dnf"], recorder)
    for name, text in (stand_ins | {"aws": f"#!{sys.executable}{AWS_CLI}"}).items():
        (commands / name).write_text(text)
        (commands / name).chmod(0o755)
    (commands / "uv").symlink_to(find_uv_bin())
    (commands / f"python3.{sys.version_info.minor}").symlink_to(os.path.realpath(sys.executable))
    (folder / "user-data").write_text(script)
    variables = {name: text for name, text in os.environ.items() if not name.startswith("CMR_")}
    variables |= {
        "PATH": f"{commands}:/usr/bin:/bin",
        "CMR_HOME": str(folder / "cmr"),
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": metadata_url,
    }
    process = subprocess.Popen(["bash", "user-data"], cwd=folder, env=variables, process_group=0)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
