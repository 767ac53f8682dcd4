#!/bin/bash
# The user data of an EC2 worker on Amazon Linux 2023. It runs once, as root.
# However it ends, it leaves its log in the workspace and shuts the instance down.

# {settings}

home=${CMR_HOME:-/opt/cmr}
imds=${AWS_EC2_METADATA_SERVICE_ENDPOINT:-http://169.254.169.254}
interrupted=75 # The worker's exit status when it was made to leave.
proven_seconds=900
# /tmp is held in memory on this system, and tasks spill to disk.
export HOME=${HOME:-/root} TMPDIR=$home/tmp AWS_REGION=$region AWS_DEFAULT_REGION=$region

about_me() {
    local token
    token=$(curl -fsS --noproxy '*' --retry 5 -m 5 -X PUT \
        -H 'X-aws-ec2-metadata-token-ttl-seconds: 60' "${imds%/}/latest/api/token")
    curl -fsS --noproxy '*' --retry 5 -m 5 \
        -H "X-aws-ec2-metadata-token: $token" "${imds%/}/latest/meta-data/$1"
}

leave() {
    local status=$?
    set +e
    echo "Leaving with status $status"
    aws s3 cp --only-show-errors "$home/log" "$folder/${instance:-unknown-$RANDOM}.log"
    # The group replaces an instance that only shuts down. That is right for one that was
    # interrupted or failed late, but a successor would be as idle, or fail to boot too.
    if ((status == 0 || (status != interrupted && SECONDS < proven_seconds))); then
        for pause in 1 2 4 8 16 32; do # It is refused until the group has finished launching us.
            aws autoscaling terminate-instance-in-auto-scaling-group \
                --instance-id "$instance" --should-decrement-desired-capacity && break
            sleep $pause
        done
    fi
    shutdown -h now
}

trap leave EXIT
set -eu
instance=
shutdown -h "+$max_minutes"
mkdir -p "$TMPDIR"
cd "$home"
exec >>log 2>&1
instance=$(about_me instance-id)

if ((gpus)); then
    # The worker counts /dev/nvidiaN, which the driver's first user makes. With no driver the boot
    # fails, or the instance would be billed for GPUs that no task can use.
    for pause in 1 2 4 8 16 32; do
        nvidia-smi -L && break
        sleep $pause
    done
    nvidia-smi
fi

dnf install -y -q "python$python" || echo "uv will fetch Python $python"
if ! command -v uv; then
    python3 -m venv tools
    tools/bin/pip install -q "uv==$uv_version"
    PATH=$PATH:$home/tools/bin
fi
aws s3 cp --only-show-errors "$wheel" "${wheel##*/}"
aws s3 cp --only-show-errors "$folder/versions.txt" versions.txt
uv venv -q --no-project --python "$python" engine
uv pip install -q --python engine --constraint versions.txt "./${wheel##*/}" "uv==$uv_version"

engine/bin/python -m cmr.workers.ec2 "$workspace" "$group" "$imds" "$idle_seconds"
