#cloud-config
# Makes a new VM an agent of your mesh. The image needs Python 3.11 or later, as Debian 12 and Ubuntu 24.04 have.
# Replace the three values in capitals. Whoever can read the VM's user data can read the key.
package_update: true
packages: [python3-venv]
users:
  - default
  - {name: bagflow, system: true}
write_files:
  - path: /etc/bagflow/mesh.key
    permissions: "0600"
    content: "MESH_KEY"
  - path: /etc/bagflow/agent.toml
    content: |
      join = "MESH_HOST:7420"
      label = "site=cloud"
runcmd:
  - |
    set -e
    # The archive that `git archive --prefix=bagflow/ -o bagflow.tar.gz HEAD` makes.
    curl -fsSL "SOURCE_URL" | tar -xz -C /usr/src
    python3 -m venv /opt/bagflow
    /opt/bagflow/bin/pip install /usr/src/bagflow
    chown bagflow /etc/bagflow/mesh.key
    install -m 644 /usr/src/bagflow/scripts/bagflow.service /etc/systemd/system/
    systemctl enable --now bagflow.service
