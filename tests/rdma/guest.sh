#!/bin/bash
# The guest's first process, on the host's files. It makes two Soft-RoCE devices with a cable between
# them, and runs its arguments.
export PATH=/usr/sbin:/usr/bin HOME=/run TMPDIR=/run TERM=dumb OPENBLAS_NUM_THREADS=1

set_up() (
    set -e
    mount -t proc proc /proc
    mount -t sysfs sysfs /sys
    mount -t devtmpfs devtmpfs /dev
    ln -s /proc/self/fd /dev/fd
    mkdir /dev/shm
    mount -t tmpfs tmpfs /dev/shm
    mount -t tmpfs tmpfs /run

    # This Soft-RoCE works in the first network namespace only, so both ends of the cable are in it.
    # The rules send what one end has for the other over the cable, though its address is local.
    ip link set lo up
    ip link add cable0 mtu 9000 type veth peer name cable1 mtu 9000
    ip rule add priority 100 lookup local
    ip rule delete priority 0
    for end in 0 1; do
        own=192.0.2.$((end + 1)) other=192.0.2.$((2 - end))
        echo 1 >/proc/sys/net/ipv4/conf/cable$end/accept_local
        ip address add $own/24 dev cable$end
        ip link set cable$end up
        ip route add $other dev cable$end table 1$end
        ip rule add priority 10 iif cable$end lookup local
        ip rule add priority 20 from $own to $other lookup 1$end
        rdma link add rxe$end type rxe netdev cable$end
    done
)

ulimit -l unlimited
set_up && SOFT_ROCE_CABLE=1 "$@" 2>&1 | cat
echo "The tests have exited with ${PIPESTATUS[0]}"
echo o >/proc/sysrq-trigger
sleep 10
