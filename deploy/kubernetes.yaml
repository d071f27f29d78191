# Replicas of two GPUs each, behind vllm-router. First push the images and name them below, make a claim `models` that
# holds the checkpoint and that several nodes can mount, and:
#   kubectl create namespace tallow
#   kubectl --namespace tallow create secret generic tallow --from-env-file secrets   # TALLOW_API_KEY, TALLOW_DATABASE
apiVersion: apps/v1
kind: Deployment
metadata: {name: replica, namespace: tallow}
spec:
  replicas: 2
  # There may be no spare GPUs to surge onto.
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  selector: {matchLabels: {app: tallow}}
  template:
    metadata:
      labels: {app: tallow}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext: {runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: tallow
          image: tallow:cuda
          args:
            - serve
            - Laguna-S-2.1-W4A16-AUTOROUND-REAP=/models/laguna
            - --tensor-parallel=2
            - --metrics-listen=0.0.0.0:9090
            - --log-format=json
          envFrom: [{secretRef: {name: tallow}}]
          ports: [{name: api, containerPort: 8080}, {name: metrics, containerPort: 9090}]
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 2}
          # Loading may take half an hour.
          startupProbe: {httpGet: {path: /health, port: api}, periodSeconds: 5, failureThreshold: 360}
          readinessProbe: {httpGet: {path: /health, port: api}, periodSeconds: 2}
          livenessProbe: {httpGet: {path: /health, port: api}, periodSeconds: 10, timeoutSeconds: 5}
          # So that the router drops the pod before it refuses requests.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: nccl, mountPath: /dev/shm}
      volumes:
        - {name: models, persistentVolumeClaim: {claimName: models, readOnly: true}}
        - {name: data, emptyDir: {}}
        - {name: nccl, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: router, namespace: tallow}
spec:
  # Each router has its own table of sessions.
  replicas: 1
  selector: {matchLabels: {app: router}}
  template:
    metadata:
      labels: {app: router}
    spec:
      serviceAccountName: router
      securityContext: {runAsNonRoot: true}
      containers:
        - name: router
          image: tallow:router
          args:
            - --host=0.0.0.0
            - --port=8080
            - --policy=cache_aware
            - --session-affinity=hard
            - --health-check-interval-secs=1
            - --disable-circuit-breaker
            - --service-discovery
            - --service-discovery-namespace=tallow
            - --service-discovery-port=8080
            - --selector=app=tallow
          ports: [{name: api, containerPort: 8080}]
          resources:
            requests: {cpu: "1", memory: 1Gi}
          readinessProbe: {tcpSocket: {port: api}}
---
# Let only /v1 in from outside: the router's own routes need no key.
apiVersion: v1
kind: Service
metadata: {name: api, namespace: tallow}
spec:
  selector: {app: router}
  ports: [{port: 80, targetPort: api}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: router, namespace: tallow}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: router, namespace: tallow}
rules: [{apiGroups: [""], resources: [pods], verbs: [get, list, watch]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: router, namespace: tallow}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: router}
subjects: [{kind: ServiceAccount, name: router, namespace: tallow}]
