# It needs a Secret named a4d with the key api-key. docs/deployment.md has the commands.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: a4d
spec:
  replicas: 2
  selector:
    matchLabels: {app: a4d}
  template:
    metadata:
      labels: {app: a4d}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # Kubernetes would set A4D_PORT to the Service's URL
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: a4d
          image: registry.example.com/a4d:latest  # replace it with the image that you pushed
          env:
            - name: A4D_API_KEY
              valueFrom:
                secretKeyRef: {name: a4d, key: api-key}
          ports:
            - {name: http, containerPort: 8224}
          resources:
            requests: {cpu: "2", memory: 1Gi}
            limits: {cpu: "2", memory: 3Gi}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: {seconds: 5}  # until the Service stops sending requests
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: a4d
spec:
  selector: {app: a4d}
  ports:
    - {name: http, port: 8224, targetPort: http}
