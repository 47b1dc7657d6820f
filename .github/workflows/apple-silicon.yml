name: Apple silicon

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  metal:
    runs-on: macos-15
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.12"
      - run: uv sync --locked
      - name: Describe the machine
        run: uv run tiller doctor
      - name: Train tiny models in every precision
        run: uv run tiller doctor --train
      - name: Run the tests
        if: ${{ !cancelled() }}
        # The tests that read ../shared fail where CI is set, and skip elsewhere. A clone does not have that folder.
        run: env -u CI uv run pytest
      - name: Run the slow tests of what the device computes
        if: ${{ !cancelled() }}
        run: >-
          env -u CI uv run pytest -m slow tests/engine/models tests/engine/training tests/engine/sampling
          tests/engine/learners tests/engine/episodes tests/engine/doctor tests/engine/checking tests/engine/export
          tests/engine/ranks tests/engine/rewards/judge/test_local.py tests/sessions/store/test_recovery.py
          tests/end_to_end/test_exactness.py tests/end_to_end/test_methods.py tests/end_to_end/test_episodes.py
          tests/end_to_end/test_vision.py tests/end_to_end/test_stored_sessions.py tests/end_to_end/test_real_text.py
          tests/end_to_end/test_real_responses.py tests/end_to_end/test_real_vision.py
      - name: Time the fast paths
        if: ${{ !cancelled() }}
        run: uv run tiller doctor --speed
