#!/bin/bash
# Builds the kernels for 64-bit Arm and runs their tests under emulation. `make test-arm` runs this
# from the repository's root, and the arguments go to pytest. It needs Debian, but not root.
set -euo pipefail

PYTHON=${PYTHON:-python3}
CXX=${ARM_CXX:-aarch64-linux-gnu-g++}
FOLDER=$PWD/build/arm
SYSROOT=$FOLDER/sysroot

for program in apt-get dpkg-deb qemu-aarch64 "${CXX%% *}"; do
  if ! command -v "$program" >/dev/null; then
    echo "$program was not found. This test needs Debian and the packages that this installs:" >&2
    echo "  sudo apt-get install g++-aarch64-linux-gnu qemu-user" >&2
    exit 1
  fi
done

# apt gets a state of its own, so that it downloads Python for Arm and installs nothing.
if [ ! -d "$SYSROOT" ]; then
  APT=$FOLDER/apt
  rm -rf "$APT"
  mkdir -p "$APT"/{lists,archives}/partial
  options=(-qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1)
  options+=(-o Dir::State::status=/dev/null -o "Dir::State::lists=$APT/lists" -o "Dir::Cache=$APT")
  apt-get "${options[@]}" update --error-on=any
  apt-get "${options[@]}" install --download-only --no-install-recommends \
    python3 libpython3-dev libstdc++6
  for package in "$APT"/archives/*.deb; do dpkg-deb --extract "$package" "$APT/unpacked"; done
  mv "$APT/unpacked" "$SYSROOT"
  rm -rf "$APT"
fi

# The Cortex-A53 has only the first version of the architecture, which every Arm machine runs.
ARM_PYTHON=(qemu-aarch64 -cpu cortex-a53 -L "$SYSROOT" "$SYSROOT/usr/bin/python3")

# Under the emulated Python, setup.py chooses what it would on an Arm machine. The packages that it
# imports are pure Python, so the host's copies serve, and the compiler runs at the host's speed.
PYTHONPATH=$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_path("purelib"))') \
  PATH=$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_path("scripts"))'):$PATH \
  FASTSB_REQUIRE_KERNELS=1 CXX=$CXX CXXFLAGS="-idirafter '$SYSROOT/usr/include'" \
  "${ARM_PYTHON[@]}" -B setup.py --quiet build_ext \
  --build-lib "$FOLDER/lib" --build-temp "$FOLDER/objects"

OMP_NUM_THREADS=1 "$PYTHON" -m pytest -p tests.platforms.emulation -m 'not triton and not full' \
  --emulated-python="${ARM_PYTHON[*]@Q}" --emulated-extension="$FOLDER/lib/fastsb" \
  tests/functional tests/kernels/test_philox.py tests/training/test_optimizer.py \
  tests/platforms/test_remaining_calls.py "$@"
