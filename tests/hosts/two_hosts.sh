#!/usr/bin/env bash
# Runs a script on two hosts of two ranks each: one under torchrun, one under `shardplug run`.
# A host has its own network, name and /dev/shm. All of it ends with this process tree:
#
#     unshare --map-root-user --net --mount --pid --fork --kill-child --mount-proc \
#         bash two_hosts.sh PYTHON SCRIPT
set -euo pipefail
python=$1 script=$2

mount -t tmpfs tmpfs /run
ip netns add host0
ip netns add host1
ip link add wire netns host0 type veth peer name wire netns host1

on_host() {
    local host=$1
    shift
    ip -n "host$host" address add "192.0.2.$((host + 1))/24" dev wire
    ip -n "host$host" link set wire up
    ip -n "host$host" link set lo up
    GLOO_SOCKET_IFNAME=wire OMP_NUM_THREADS=1 ip netns exec "host$host" unshare --mount --uts \
        sh -c 'mount -t tmpfs tmpfs /dev/shm && hostname "$0" && exec "$@"' "host$host" \
        "$@" --nnodes 2 --node-rank "$host" --master-addr 192.0.2.1 --master-port 29500 "$script"
}

on_host 0 "$python" -m torch.distributed.run --nproc-per-node 2 &
first=$!
on_host 1 "$python" -m shardplug run -n 2
wait "$first"
