# Reflects the frames that arrive on each labelled node's eth1. The port takes all of them, so name a spare card.
#
#     kubectl label node NODE pollmode=true
#     kubectl apply -f daemonset.yaml
#
# The image is the one that `ci/package` builds. A change to the ConfigMap is reloaded by itself.
apiVersion: v1
kind: ConfigMap
metadata:
  name: pollmode
data:
  pollmode.toml: |
    require = ["hugepages"]

    [ports.card]
    driver = "af_xdp"
    iface = "eth1"

    [[forward]]
    from = "card"
    to = "card"
    mode = "macswap"

    [workers]
    idle = "sleep"

    [metrics]
    listen = "${POD_IP}:9184"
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
        prometheus.io/scrape: "true"
        prometheus.io/port: "9184"
    spec:
      nodeSelector: { pollmode: "true" }
      hostNetwork: true
      automountServiceAccountToken: false
      containers:
        - name: pollmode
          image: localhost/pollmode:0.1.0
          args: [run, --watch, /etc/pollmode/pollmode.toml]
          env:
            # On an IPv6 node, put it in brackets in `listen`.
            - name: POD_IP
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
          ports:
            - { name: metrics, containerPort: 9184 }
          startupProbe:
            httpGet: { path: /healthz, port: metrics }
            timeoutSeconds: 3
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            timeoutSeconds: 3
          resources:
            # One CPU for each worker, and one more. With whole CPUs and limits alone, the kubelet's static policy
            # gives the pod CPUs of its own.
            limits:
              cpu: "2"
              memory: 256Mi
              # Enough for a card of 64 channels. Each takes about 5 MiB.
              hugepages-2Mi: 512Mi
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            seccompProfile: { type: RuntimeDefault }
            capabilities:
              drop: [ALL]
              # For the sockets, to attach the XDP program, to load it, and to lock the pool.
              add: [NET_RAW, NET_ADMIN, BPF, IPC_LOCK]
          volumeMounts:
            - { name: config, mountPath: /etc/pollmode, readOnly: true }
            - { name: run, mountPath: /run }
      volumes:
        - name: config
          configMap: { name: pollmode }
        # For the control socket: kubectl exec POD -- pollmode stats
        - name: run
          emptyDir: { medium: Memory }
