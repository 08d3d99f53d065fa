#!/usr/bin/env bash
# A Docker daemon of the tests' own, on a host of its own, with both images loaded.
# Usage: docker.sh up | down | env | exec COMMAND...
#
# Docker 20.10 can deadlock for good under the churn of the tests, which must not befall the machine's daemon.

# shellcheck source-path=SCRIPTDIR source=lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

DIR=$TESTBED/docker
export DOCKER_HOST=unix://$DIR/socket

up() {
  local image images=()
  if is_up; then return; fi
  command -v dockerd >/dev/null || apt_install docker.io
  apt_install catatonit iproute2 iptables procps
  for image in base pause; do images+=("$("$(dirname "${BASH_SOURCE[0]}")/image.sh" "$image" 9>&-)"); done

  fresh_state
  host_up docker
  # The machine's own daemon and containerd have fixed paths here.
  on docker mount -t tmpfs -o mode=755 tmpfs /run
  on docker mount --make-rshared /
  echo "{\"data-root\": \"$DIR/data\"}" >"$DIR/daemon.json"
  spawn_on docker dockerd dockerd --host "$DOCKER_HOST" --config-file "$DIR/daemon.json"
  wait_for 30 "the daemon" docker info
  for image in "${images[@]}"; do docker load --quiet --input "$image" >&2; done
  touch "$DIR/ready"
}

down() { stop_all; }

case ${1-} in
  up) lock docker; up ;;
  down) lock docker; down ;;
  env) echo "export DOCKER_HOST=$DOCKER_HOST RUNYARD_TEST_DOCKER=1" ;;
  exec) enter docker; exec "${ENTER[@]}" "${@:2}" ;;
  *) die "usage: up | down | env | exec COMMAND..." ;;
esac
