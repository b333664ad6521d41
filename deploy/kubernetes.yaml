# Two replicas of eight GPUs each, behind vllm-router. This file has not been run on a cluster.
# It needs the image of deploy/Dockerfile, and a volume claim called "models" that holds the model.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nybble
spec:
  replicas: 2
  selector:
    matchLabels: {app: nybble}
  template:
    metadata:
      labels: {app: nybble}
    spec:
      terminationGracePeriodSeconds: 50 # The pause below, --shutdown-timeout and a margin.
      containers:
        - name: server
          image: nybble
          args:
            - serve
            - /models/DeepSeek-V3.1-NVFP4
            - --served-model-name=deepseek
            - --tensor-parallel-size=8
            - --host=0.0.0.0
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 8}
          # The port opens once the model is loaded. A server that loses a rank exits by itself.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]} # For the router to stop sending requests.
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models}
        - name: shared-memory # MPI and NCCL need more than a container's default.
          emptyDir: {medium: Memory}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nybble-router
spec:
  replicas: 1
  selector:
    matchLabels: {app: nybble-router}
  template:
    metadata:
      labels: {app: nybble-router}
    spec:
      serviceAccountName: nybble-router
      containers:
        - name: router
          image: nybble
          command: [vllm-router]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --policy=cache_aware
            - --health-check-interval-secs=2
            - --health-failure-threshold=1
            - --cb-failure-threshold=1
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=8000
            - --selector=app=nybble
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /readiness, port: http}
          livenessProbe:
            httpGet: {path: /liveness, port: http}
---
apiVersion: v1
kind: Service
metadata:
  name: nybble
spec:
  selector: {app: nybble-router}
  ports:
    - {port: 8000, targetPort: http}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nybble-router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nybble-router
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: nybble-router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nybble-router}
subjects:
  - {kind: ServiceAccount, name: nybble-router}
