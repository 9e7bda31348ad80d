"""A real etcd, API server and controller manager of the tests' own, on loopback. With no kubelet, no pod runs."""

import json
import secrets
import ssl
import subprocess
import time
from contextlib import ExitStack

import httpx2
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from serve_app.cli.cluster import free_ports
from tests.support.programs import program


class RefusedError(Exception):
    pass


class ControlPlane:
    def __init__(self, folder):
        self._folder, self._stack, self._started = folder, ExitStack(), {}
        self._programs = {n: program(n) for n in ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl")}

    def __enter__(self):
        try:
            self._start_all()
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start(self, name, **options):
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
        with (self._folder / f"{name}.log").open("wb") as log:
            process = subprocess.Popen([self._programs[name], *flags], stdout=log, stderr=log, env={})
        self._started[name] = self._stack.enter_context(process)
        self._stack.callback(process.kill)

    def _start_all(self):
        folder, token = self._folder, secrets.token_hex(16)
        clients, peers, port = free_ports(3)
        clients, peers, url = f"http://127.0.0.1:{clients}", f"http://127.0.0.1:{peers}", f"https://127.0.0.1:{port}"
        self._start(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=clients,
            advertise_client_urls=clients,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
        )
        form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        (folder / "signing.key").write_bytes(ec.generate_private_key(ec.SECP256R1()).private_bytes(*form))
        (folder / "tokens").write_text(f"{token},tester,1,system:masters\n")
        self._start(
            "kube-apiserver",
            etcd_servers=clients,
            bind_address="127.0.0.1",
            secure_port=port,
            # By default it advertises the address of the default route. Loopback is allowed only with no reconciler.
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            cert_dir=folder,
            token_auth_file=folder / "tokens",
            authorization_mode="RBAC",
            service_account_issuer=url,
            service_account_key_file=folder / "signing.key",
            service_account_signing_key_file=folder / "signing.key",
            service_cluster_ip_range="198.51.100.0/24",
        )
        self.wait_for(lambda: (folder / "apiserver.key").exists())  # It is written after the certificate.
        trusted = ssl.create_default_context(cafile=folder / "apiserver.crt")
        trusted.verify_flags &= ~ssl.VERIFY_X509_STRICT
        headers = {"authorization": f"Bearer {token}"}
        client = httpx2.Client(base_url=url, verify=trusted, headers=headers, timeout=60, trust_env=False)
        self.http = self._stack.enter_context(client)
        self.wait_for(self._is_ready)
        config = {
            "clusters": [{"name": "own", "cluster": {"server": url, "certificate-authority": "apiserver.crt"}}],
            "users": [{"name": "own", "user": {"token": token}}],
            "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
            "current-context": "own",
        }
        (folder / "kubeconfig").write_text(yaml.safe_dump(config))
        self._start(
            "kube-controller-manager",
            kubeconfig=folder / "kubeconfig",
            controllers="serviceaccount,endpointslice,disruption",
            secure_port=0,
            leader_elect="false",
        )

    def _is_ready(self):
        try:
            return self.http.get("/readyz").is_success
        except httpx2.TransportError:
            return False

    def wait_for(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            for name, process in self._started.items():
                assert process.poll() is None, f"{name} exited:\n{(self._folder / f'{name}.log').read_text()[-3000:]}"
            assert time.monotonic() < deadline, f"The control plane did not get there. Its logs are in {self._folder}."
            time.sleep(0.1)

    def kubectl(self, *arguments, text=None):
        """A warning fails too, such as that for a deprecated field."""
        own = [f"--kubeconfig={self._folder / 'kubeconfig'}", "--warnings-as-errors"]
        command, env = [self._programs["kubectl"], *own, *arguments], {"HOME": str(self._folder)}
        ended = subprocess.run(command, input=text, capture_output=True, text=True, env=env, cwd=self._folder)
        if ended.returncode:
            raise RefusedError(ended.stderr)
        return ended.stdout

    def call(self, method, path, body=None, **parameters):
        headers = {"content-type": "application/merge-patch+json" if method == "PATCH" else "application/json"}
        content = None if body is None else json.dumps(body)
        parameters["fieldValidation"] = "Strict"
        response = self.http.request(method, path, content=content, params=parameters, headers=headers)
        if response.is_error:
            raise RefusedError(response.json()["message"])
        return response.json()
