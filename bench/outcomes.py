"""A pytest plugin that adds each test's outcome to a CSV file at once, so that a run which is cut off keeps them."""

import csv
import os

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--outcomes", help="the CSV file")


def pytest_configure(config):
    is_worker = hasattr(config, "workerinput")
    config.pluginmanager.register(Worker() if is_worker else Recorder(config.getoption("outcomes")))


class Recorder:
    def __init__(self, path):
        self.path = path

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.add(report, report.duration, " ".join(f"{name}={value}" for name, value in report.user_properties))

    def pytest_collectreport(self, report):
        if report.failed:
            self.add(report, 0, "")

    def add(self, report, seconds, note):
        if report.failed:
            lines = report.longreprtext.splitlines()
            note = next((line[1:].strip() for line in lines if line.startswith("E ")), lines[-1])[:200]
        with open(self.path, "a", newline="") as file:
            csv.writer(file, lineterminator="\n").writerow([report.nodeid, report.outcome, f"{seconds:.2f}", note])


class Worker:
    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        """After an illegal memory access every CUDA call of a process fails. Let pytest-xdist start another."""
        if report.failed:
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                os._exit(1)
