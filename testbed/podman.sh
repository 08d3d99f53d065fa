#!/usr/bin/env bash
# Podman's socket, for the Docker backend, on a host of its own, with both images loaded and two stand-in GPUs.
# Usage: podman.sh up [--rootless] | down | env | exec COMMAND...

# shellcheck source-path=SCRIPTDIR source=lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

DIR=$TESTBED/podman
VERSION=5.8
PREFIX=$CACHE/podman-$VERSION
export DOCKER_HOST=unix://$DIR/home/socket

write_config() {
  local config=$DIR/home/.config/containers
  install -D -m 644 -t "$config" "$PREFIX/etc/containers/policy.json"
  cat >"$config/containers.conf" <<CONF
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"
helper_binaries_dir = ["$PREFIX/bin", "$PREFIX/lib/podman", "$PREFIX/libexec/podman", "$DEBS/aardvark-dns/usr/lib/podman"]
[network]
network_backend = "netavark"
network_config_dir = "$DIR/home/networks"
default_rootless_network_cmd = "slirp4netns"
firewall_driver = "none"
[containers]
# Podman's own may be above what this machine allows.
default_ulimits = []
CONF
  printf '%s\n' '[storage]' 'driver = "overlay"' "graphroot = \"$DIR/home/data\"" 'runroot = "/run/podman/storage"' \
    >"$config/storage.conf"
  printf '%s\n' '[[registry]]' 'location = "127.0.0.1:5000"' 'insecure = true' >"$DIR/registries.conf"
  SETTINGS=(PATH="$PREFIX/bin:$SYSTEM_PATH" HOME="$DIR/home" XDG_RUNTIME_DIR=/run/podman
    CONTAINERS_CONF="$config/containers.conf" CONTAINERS_STORAGE_CONF="$config/storage.conf")
}

# As `nvidia-ctk cdi generate` would describe real ones.
describe_gpus() {
  local gpu
  echo $'cdiVersion: 0.5.0\nkind: nvidia.com/gpu\ndevices:'
  for gpu in 0 1; do
    echo "- {name: '$gpu', containerEdits: {mounts: [{hostPath: /dev/null, containerPath: /dev/nvidia$gpu, options: [bind]}]}}"
  done
}

start_host() {
  host_up podman
  on podman mount -t tmpfs -o mode=755 tmpfs /run
  on podman mount -t tmpfs tmpfs /dev/shm
  on podman mkdir /run/{podman,cdi}
  describe_gpus | on podman tee /run/cdi/nvidia.yaml >/dev/null
  # This build reads no other.
  on podman mount --bind "$DIR/registries.conf" "$PREFIX/etc/containers/registries.conf"
  # An address at which containers reach servers that tests start.
  on podman ip link add eth0 up type bridge
  on podman ip address add 10.234.0.1/24 dev eth0
  # Podman asks it about its helpers for each `docker version`, which takes seconds.
  on podman mount --bind /bin/false /usr/bin/dpkg-query
  on podman mount --make-rshared /
}

# What a distribution sets up for each user.
admit_nobody() {
  local file
  apt_install uidmap
  echo nobody:200000:65536 >"$DIR/subids"
  for file in /etc/sub{u,g}id; do on podman mount --bind "$DIR/subids" "$file"; done
  on podman mount -t tmpfs -o mode=755 tmpfs /dev/net
  on podman mknod -m 666 /dev/net/tun c 10 200
  on podman chown -R nobody:nogroup "$DIR/home" /run/podman
}

up() {
  local mode=$* image images=() user=()
  [[ $mode =~ ^(--rootless)?$ ]] || die "unknown option $mode"
  if is_up && [[ $(<"$DIR/ready") == "$mode" ]]; then return; fi
  command -v docker >/dev/null || apt_install docker.io
  apt_install catatonit iproute2 procps
  conda_install "$PREFIX" "podman=$VERSION"
  unpack aardvark-dns
  for image in base pause; do images+=("$("$(dirname "${BASH_SOURCE[0]}")/image.sh" "$image" 9>&-)"); done

  fresh_state
  write_config
  start_host
  if [[ -n $mode ]]; then
    admit_nobody
    user=(setpriv --reuid nobody --regid nogroup --clear-groups)
  fi
  spawn_on podman service "${SETTINGS[@]}" "${user[@]}" podman system service --time 0 "$DOCKER_HOST"
  wait_for 60 "the service" docker info
  chmod 660 "$DIR/home/socket"
  for image in "${images[@]}"; do docker load --quiet --input "$image" >/dev/null; done
  echo "$mode" >"$DIR/ready"
}

down() { stop_all; }

case ${1-} in
  up) lock podman; up "${@:2}" ;;
  down) lock podman; down ;;
  env) echo "export DOCKER_HOST=$DOCKER_HOST RUNYARD_TEST_DOCKER=1" ;;
  exec) enter podman; exec "${ENTER[@]}" "${@:2}" ;;
  *) die "usage: up [--rootless] | down | env | exec COMMAND..." ;;
esac
