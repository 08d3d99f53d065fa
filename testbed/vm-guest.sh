#!/usr/bin/env bash
# What the guest of vm.sh boots into. `head` serves NFS and runs slurmctld. `login`, `node1` and `node2` are each an NFS
# client with a cache of its own.

# shellcheck source-path=SCRIPTDIR source=lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

((PPID == 1)) && [[ -n ${GUEST_KERNEL-} ]] || die "only the guest of vm.sh runs this"

DIR=/run/site
NET=10.233.0
NODES=(node1 node2)
ADA=4000

boot() {
  local package
  mount -t proc proc /proc
  mount -t sysfs sys /sys
  mount -t cgroup2 cgroup /sys/fs/cgroup
  mount -t tmpfs -o mode=755 run /run
  mount -t tmpfs tmp /tmp
  mount --mkdir -t tmpfs shm /dev/shm
  mount --mkdir -t devpts pts /dev/pts
  ln -s /proc/self/fd /dev/fd
  ln -s fd/0 /dev/stdin
  ln -s fd/1 /dev/stdout
  ln -s fd/2 /dev/stderr
  mount --mkdir --bind "$GUEST_KERNEL/lib/modules" /lib/modules
  modprobe --all virtio_net virtio_blk crc32c_generic ext4 quota_v2 bridge veth nfsd nfsv3 nfsv4
  for package in nfs-kernel-server nfs-common rpcbind quota openssh-server; do
    cp -fs "$DEBS/$package"/{,usr/}sbin/* /usr/sbin 2>/dev/null || true # each has only one of the folders
  done
  mkdir -p "$DIR"/{pid,log,state,spool,munge} /run/sshd /var/lib/nfs
  printf '%s\n' "root:*:0:0::/:/bin/bash" "ada:*:$ADA:$ADA::/home/ada:/bin/bash" \
    {sshd,_rpc,statd}':*:65533:65534::/run/sshd:/bin/false' >/etc/passwd
  echo "ada:x:$ADA:" >>/etc/group
  echo 'root:*:::::::' >/etc/shadow
  echo '127.0.0.1 localhost' >"$DIR/hosts"
  : >"$DIR/resolv.conf"
  mount --bind "$DIR/hosts" /etc/hosts
  mount --bind "$DIR/resolv.conf" /etc/resolv.conf
}

start_head() {
  hostname head
  record head 1
  ip -batch - <<IP
link set lo up
link set eth0 up
address add 10.0.2.15/24 dev eth0
link add br0 address 02:00:00:00:00:01 type bridge
address add $NET.1/24 dev br0
link set br0 up
IP
  echo "$NET.1 head" >>"$DIR/hosts"
  spawn sshd /usr/sbin/sshd -D -e -f /dev/null -h "$TESTBED/vm/host.key" \
    -o "AuthorizedKeysFile=$TESTBED/vm/user.key.pub" -o StrictModes=no -o MaxSessions=100
}

# NFS 3 locks through these two, on the server and on each client.
start_lock_daemons() {
  # shellcheck disable=SC2016
  on "$1" unshare --mount sh -ec 'mount -t tmpfs run /run; mount -t tmpfs state /var/lib/nfs
    mkdir /run/rpcbind /var/lib/nfs/sm /var/lib/nfs/sm.bak; rpcbind; rpc.statd --no-notify'
}

serve_homes() {
  mount --mkdir -o usrquota /dev/vda /srv/homes
  install -d -o ada -g ada /srv/homes/{home,scratch}/ada
  mount -t nfsd nfsd /proc/fs/nfsd
  mkdir /var/lib/nfs/v4recovery
  touch /var/lib/nfs/{etab,rmtab}
  start_lock_daemons head
  exportfs -i -o rw,sync,no_subtree_check,fsid=0 "$NET.0/24:/srv/homes"
  rpc.mountd
  rpc.nfsd --grace-time 10 4
}

start_client() {
  host_up "$1"
  join "$1" "$2"
  start_lock_daemons "$1"
  on "$1" mount -t nfs -o vers=4.2 head:/home /home
  on "$1" mount --mkdir -t nfs -o vers=3,proto=tcp head:/srv/homes/scratch /scratch
}

start_slurm() {
  local node
  mkdir -p /etc/slurm
  cat >/etc/slurm/slurm.conf <<CONF
ClusterName=runyard
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket=$DIR/munge/socket,cred_expire=30
StateSaveLocation=$DIR/state
SlurmdSpoolDir=$DIR/spool/%n
SlurmdPidFile=$DIR/spool/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
MpiDefault=none
MailProg=/bin/true
MessageTimeout=60
ReturnToService=2
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=256
SchedulerParameters=batch_sched_delay=0,sched_interval=2
NodeName=node[1-2] CPUs=4 RealMemory=1024
PartitionName=batch Nodes=ALL Default=YES
CONF
  printf '%s\n' CgroupPlugin=cgroup/v2 IgnoreSystemd=yes Constrain{RAM,Swap}Space=yes >/etc/slurm/cgroup.conf
  mungekey --create --keyfile "$DIR/munge/key"
  munged --force --key-file "$DIR/munge/key" --socket "$DIR/munge/socket" \
    --pid-file "$DIR/munge/pid" --seed-file "$DIR/munge/seed" --log-file "$DIR/log/munged.log"
  spawn slurmctld slurmctld -D
  # Slurm 22.05 overlooks the last controller of a list.
  echo '+cpuset +cpu +memory +pids' >/sys/fs/cgroup/cgroup.subtree_control
  for node in "${NODES[@]}"; do start_slurmd "$node"; done
}

# Each node sees a cgroup tree of its own, in which slurmd is where systemd would put it.
start_slurmd() {
  mkdir -p "$DIR/spool/$1" "/sys/fs/cgroup/$1/system.slice/slurmd.service"
  # shellcheck disable=SC2016
  spawn_on "$1" "slurmd-$1" sh -ec 'echo 0 >"$0/cgroup.procs"; exec unshare --cgroup "$@"' "/sys/fs/cgroup/$1" \
    sh -ec 'umount /sys/fs/cgroup; mount -t cgroup2 cgroup /sys/fs/cgroup; cd /sys/fs/cgroup
      echo 0 >system.slice/slurmd.service/cgroup.procs
      for group in . system.slice; do echo +cpuset +cpu +memory +pids >$group/cgroup.subtree_control; done
      exec slurmd -D'
}

write_commands() {
  install /dev/stdin "$DIR/on" <<ON
#!/bin/sh
read -r pid _ <"$DIR/pid/\$1" && shift && exec nsenter --target "\$pid" --all "\$@"
ON
  install /dev/stdin "$DIR/as-ada" <<AS
#!/bin/sh
exec setpriv --reuid ada --regid ada --clear-groups --reset-env env -C /home/ada "\$@"
AS
}

nodes_idle() { [[ $(sinfo -h -o %t) == idle ]]; }

boot
start_head
write_commands
serve_homes
start_client login 2
for node in "${NODES[@]}"; do start_client "$node" "1${node#node}"; done
start_slurm
wait_for 120 "idle nodes" nodes_idle
echo 'the site is up'
exec sleep infinity
