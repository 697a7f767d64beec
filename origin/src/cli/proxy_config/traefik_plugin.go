package nullgate

import (
	"context"
	"io"
	"net"
	"net/http"
	"strings"
	"time"
)

type Config struct {
	CheckURL           string
	UserHeader         string
	IdleTimeoutSeconds int
}

func CreateConfig() *Config { return &Config{} }

type guard struct {
	config    *Config
	transport *http.Transport
	next      http.Handler
}

func New(_ context.Context, next http.Handler, config *Config, _ string) (http.Handler, error) {
	transport := &http.Transport{
		DialContext: func(_ context.Context, network, address string) (net.Conn, error) {
			return net.DialTimeout(network, address, 250*time.Millisecond)
		},
		IdleConnTimeout:     time.Duration(config.IdleTimeoutSeconds) * time.Second,
		MaxIdleConnsPerHost: 256,
	}
	return &guard{config: config, transport: transport, next: next}, nil
}

func (g *guard) ServeHTTP(writer http.ResponseWriter, request *http.Request) {
	if request.Method == http.MethodGet || request.Method == http.MethodHead {
		response, body, err := g.sendCheck(request)
		// After an error or any response but a refusal, the request goes on.
		if err == nil && response.Header.Get("Nullgate-Check") != "" {
			for name, values := range response.Header {
				writer.Header()[name] = values
			}
			writer.WriteHeader(response.StatusCode)
			writer.Write(body)
			return
		}
	}
	g.next.ServeHTTP(writer, request)
}

func (g *guard) sendCheck(request *http.Request) (*http.Response, []byte, error) {
	ctx, cancel := context.WithTimeout(request.Context(), 2*time.Second)
	defer cancel()
	check, err := http.NewRequestWithContext(ctx, http.MethodGet, g.config.CheckURL, nil)
	if err != nil {
		return nil, nil, err
	}
	if user := request.Header.Get(g.config.UserHeader); user != "" {
		check.Header.Set(g.config.UserHeader, user)
	}
	check.Header.Set("X-Forwarded-Uri", request.URL.RequestURI())
	check.Header.Set("X-Forwarded-Method", request.Method)
	// Nullgate takes the last untrusted address, so RemoteAddr overrides any that a client forges.
	check.Header.Set("X-Forwarded-For", strings.Join(request.Header.Values("X-Forwarded-For"), ","))
	check.Header.Add("X-Forwarded-For", request.RemoteAddr)
	response, err := g.transport.RoundTrip(check)
	if err != nil {
		return nil, nil, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return response, body, err
}
