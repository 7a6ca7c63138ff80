# Like daemonset.yaml, on a ConnectX virtual function. It HAS NOT RUN ON A CLUSTER: the tests run the TOML in it
# on the software device, and have Kubernetes validate the rest.
#
# It assumes the SR-IOV network device plugin with a resource `example.com/connectx` (with `isRdma: true`), and
# a NetworkAttachmentDefinition `connectx` for that resource.
apiVersion: v1
kind: ConfigMap
metadata:
  name: pollmode
data:
  pollmode.toml: |
    require = ["hugepages"]

    [ports.vf]
    # The plugin sets PCIDEVICE_<the resource's name> to the address of the function that the pod got.
    pci = "${PCIDEVICE_EXAMPLE_COM_CONNECTX}"
    queues = 2
    promiscuous = false

    [[forward]]
    from = "vf"
    to = "vf"
    mode = "macswap"

    [metrics]
    listen = "0.0.0.0:9184"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: pollmode
spec:
  selector:
    matchLabels: { app: pollmode }
  template:
    metadata:
      labels: { app: pollmode }
      annotations:
        k8s.v1.cni.cncf.io/networks: connectx
        prometheus.io/scrape: "true"
        prometheus.io/port: "9184"
    spec:
      automountServiceAccountToken: false
      containers:
        - name: pollmode
          image: localhost/pollmode:0.1.0
          args: [run, --watch, /etc/pollmode/pollmode.toml]
          ports:
            - { name: metrics, containerPort: 9184 }
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            timeoutSeconds: 3
          resources:
            # Whole CPUs, and limits alone, so that the static CPU policy gives the pod CPUs of its own.
            limits:
              cpu: "3"
              memory: 256Mi
              hugepages-2Mi: 64Mi
              example.com/connectx: "1"
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: [NET_RAW, NET_ADMIN, IPC_LOCK]
          volumeMounts:
            - { name: config, mountPath: /etc/pollmode, readOnly: true }
            - { name: run, mountPath: /run }
      volumes:
        - name: config
          configMap: { name: pollmode }
        - name: run
          emptyDir: { medium: Memory }
