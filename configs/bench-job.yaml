# Measures the round trip to whatever reflects frames at the far end of a node's eth2, such as daemonset.yaml.
#
#     kubectl label node NODE pollmode-bench=true
#     kubectl apply -f bench-job.yaml
#     kubectl logs -f job/pollmode-bench
#
# `pollmode bench --help` has the other tests, and their options.
apiVersion: batch/v1
kind: Job
metadata:
  name: pollmode-bench
spec:
  backoffLimit: 0
  template:
    spec:
      nodeSelector: { pollmode-bench: "true" }
      restartPolicy: Never
      hostNetwork: true
      automountServiceAccountToken: false
      containers:
        - name: bench
          image: localhost/pollmode:0.1.0
          args:
            - bench
            - latency
            - --tx=net_af_xdp0,iface=eth2
            - --rx=net_af_xdp0
            - --sizes=64,1518
            - --rate=100pps
            - --trial=3s
            - --repeat=1
          resources:
            limits:
              cpu: "2"
              memory: 256Mi
              hugepages-2Mi: 512Mi
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            seccompProfile: { type: RuntimeDefault }
            capabilities:
              drop: [ALL]
              add: [NET_RAW, NET_ADMIN, BPF, IPC_LOCK]
