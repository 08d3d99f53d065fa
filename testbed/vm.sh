#!/usr/bin/env bash
# A small site on a kernel of its own, under qemu: homes on NFS with a quota, and Slurm on cgroup v2.
# Usage: vm.sh up | down | env | install BINARY | exec HOST COMMAND... | root HOST COMMAND...
#
# The guest's root is this machine's, read-only, with its changes kept in memory. vm-guest.sh is its first process.

# shellcheck source-path=SCRIPTDIR source=lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

HERE=$(realpath "$(dirname "${BASH_SOURCE[0]}")")
DIR=$TESTBED/vm
SERVERS=(nfs-kernel-server nfs-common rpcbind quota openssh-server)

# Sets KERNEL to the folder of Debian's kernel package, and RELEASE to its version.
unpack_kernel() {
  local package
  package=$(apt-cache depends linux-image-amd64 | sed -n 's/.*Depends: //p')
  unpack "$package"
  KERNEL=$DEBS/$package RELEASE=${package#linux-image-}
  [[ -f $KERNEL/lib/modules/$RELEASE/modules.dep ]] || depmod --basedir "$KERNEL" "$RELEASE"
}

# Installing it would remove a qemu-utils of another version. Sets QEMU to the command.
unpack_qemu() {
  local package
  # shellcheck disable=SC2046
  apt_install $(apt-cache depends qemu-system-x86 | sed -n 's/^ *Depends: \(lib\)/\1/p')
  for package in qemu-system-{x86,common,data} seabios; do unpack "$package"; done
  QEMU=(QEMU_MODULE_DIR="$(dirname "$DEBS"/qemu-system-*/usr/lib/*/qemu/accel-tcg-x86_64.so)"
    "$DEBS/qemu-system-x86/usr/bin/qemu-system-x86_64" -L "$DEBS/qemu-system-data/usr/share/qemu"
    -L "$DEBS/seabios/usr/share/seabios")
}

build_initramfs() {
  local root=$DIR/initramfs
  mkdir -p "$root"/{lent,changes,root}
  cp "$DEBS/busybox-static/bin/busybox" "$root"
  # shellcheck disable=SC2046
  cp -t "$root" $(boot_modules)
  install /dev/stdin "$root/init" <<INIT
#!/busybox sh
set -e
for module in $(boot_modules | xargs basename -a | xargs); do /busybox insmod /\$module; done
/busybox mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 lent /lent
/busybox mount -t tmpfs changes /changes
/busybox mkdir /changes/files /changes/work
/busybox mount -t overlay -o lowerdir=/lent,upperdir=/changes/files,workdir=/changes/work root /root
/busybox mount -t devtmpfs dev /root/dev
export RUNYARD_TESTBED_DIR=$TESTBED GUEST_KERNEL=$KERNEL PATH=$SYSTEM_PATH
exec /busybox switch_root /root /usr/bin/catatonit -- $HERE/vm-guest.sh
INIT
  (cd "$root" && find . | ./busybox cpio -o -H newc) >"$DIR/initramfs.cpio" 2>/dev/null
}

# In the order that they load.
boot_modules() {
  modprobe --dirname "$KERNEL" --set-version "$RELEASE" --show-depends --all virtio_pci 9pnet_virtio 9p overlay |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }'
}

write_ssh_config() {
  local key
  for key in host user; do ssh-keygen -q -t ed25519 -N '' -C runyard-testbed -f "$DIR/$key.key"; done
  echo "vm $(<"$DIR/host.key.pub")" >"$DIR/known_hosts"
  cat >"$DIR/ssh_config" <<CONF
HostName 127.0.0.1
HostKeyAlias vm
User root
IdentityFile $DIR/user.key
IdentitiesOnly yes
UserKnownHostsFile $DIR/known_hosts
BatchMode yes
ControlPath $DIR/ssh
CONF
}

guest_answers() {
  ! is_gone qemu || die "the guest has stopped; see $DIR/log/qemu.log"
  grep -q '^the site is up' "$DIR/log/qemu.log"
}

up() {
  local package
  if is_up; then return; fi
  [[ $(dpkg --print-architecture) == amd64 ]] || die "the guest runs this machine's programs, and must be amd64"
  apt_install kmod e2fsprogs binutils slurm-wlm munge catatonit iproute2 procps openssh-client \
    libwrap0 libtirpc3 libevent-core-2.1-7 libkeyutils1 libsqlite3-0 libxml2 libdevmapper1.02.1
  for package in busybox-static "${SERVERS[@]}"; do unpack "$package"; done
  unpack_kernel
  unpack_qemu

  fresh_state
  build_initramfs
  write_ssh_config
  mkfs.ext4 -q -O quota -E lazy_itable_init=0 "$DIR/homes.ext4" 4G >/dev/null
  # The guest's only network is this host's loopback. A nested KVM may open and then boot nothing, so it is emulated.
  # With random addresses, qemu would translate a program anew each time that it starts.
  host_up vm
  spawn_on vm qemu "${QEMU[@]}" -accel tcg -cpu max,-avx,-avx2 -smp 1 -m 3G \
    -nodefaults -display none -serial stdio -no-reboot \
    -kernel "$KERNEL/boot/vmlinuz-$RELEASE" -initrd "$DIR/initramfs.cpio" \
    -append 'console=ttyS0 quiet panic=-1 mitigations=off norandmaps init_on_alloc=0' \
    -virtfs local,path=/,mount_tag=lent,security_model=none,readonly=on,multidevs=remap \
    -drive "file=$DIR/homes.ext4,format=raw,if=virtio,cache=unsafe" \
    -device virtio-net-pci,netdev=net,romfile= -netdev user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:22-:22
  local deadline=$((SECONDS + 600))
  until guest_answers; do
    ((SECONDS < deadline)) || die "timed out waiting for the guest; see $DIR/log/qemu.log"
    sleep 1
  done
  spawn_on vm ssh ssh -F "$DIR/ssh_config" -MN vm
  wait_for 60 ssh test -S "$DIR/ssh"
  touch "$DIR/ready"
}

down() { stop_all; }

# guest HOST COMMAND...: runs it as root on one of the guest's hosts. It fails if the shared connection has gone.
guest() {
  [[ -S $DIR/ssh ]] || die "the guest is not up"
  exec ssh -F "$DIR/ssh_config" -o ProxyCommand=false vm "exec /run/site/on ${*@Q}"
}

# The guest caches this machine's files for good, so each copy gets a new name.
install_runyard() {
  local copy
  copy=$(mktemp "$DIR/runyard.XXXXXX")
  strip -o "$copy" "$1"
  (guest head install "$copy" /usr/local/bin/runyard)
  rm "$copy"
}

case ${1-} in
  up) lock vm; up ;;
  down) lock vm; down ;;
  env) echo "export RUNYARD_TEST_VM=$HERE/vm.sh" ;;
  install) install_runyard "${2:?binary}" ;;
  exec) guest "${2:?host}" /run/site/as-ada "${@:3}" ;;
  root) guest "${2:?host}" "${@:3}" ;;
  *) die "usage: up | down | env | install BINARY | exec HOST COMMAND... | root HOST COMMAND..." ;;
esac
