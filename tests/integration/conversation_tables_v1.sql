-- A SQLite dump of version 1 of the conversation tables. Every release must read it, so do not regenerate it.
BEGIN TRANSACTION;
CREATE TABLE sse_chat_conversation (
	"key" VARCHAR(32) NOT NULL,
	owner VARCHAR(255) NOT NULL,
	conversation_id VARCHAR(128) NOT NULL,
	title VARCHAR(100) NOT NULL,
	created_at BIGINT NOT NULL,
	updated_at BIGINT NOT NULL,
	version BIGINT NOT NULL,
	head_id VARCHAR(32) NOT NULL,
	run_id VARCHAR(32) NOT NULL,
	lease_expires_at BIGINT NOT NULL,
	max_history_tokens BIGINT,
	PRIMARY KEY ("key"),
	CONSTRAINT sse_chat_conversation_owner_id UNIQUE (owner, conversation_id)
);
INSERT INTO "sse_chat_conversation" VALUES('27aecfa010c7ca88c1dad14f43705f30','alice','order','Where is order 6?',1756089791063360,1756089791179526,11,'0198df1bb2cb77c7a92430d3f86f6340','',1756089803198143,NULL);
INSERT INTO "sse_chat_conversation" VALUES('f63551e1508b10e3fa5c97ed72c98f7c','alice','returns','What is the return policy?',1756089792284314,1756089792284314,2,'0198df1bb71c72ba9a667bbee542ed3a','a935e9b7b87571c20c032cfdcff49792',1756089808298680,NULL);
CREATE TABLE sse_chat_message (
	id VARCHAR(32) NOT NULL,
	conversation_key VARCHAR(32) NOT NULL,
	parent_id VARCHAR(32) NOT NULL,
	role VARCHAR(16) NOT NULL,
	status VARCHAR(32) NOT NULL,
	data TEXT NOT NULL,
	PRIMARY KEY (id),
	FOREIGN KEY(conversation_key) REFERENCES sse_chat_conversation ("key") DEFERRABLE INITIALLY DEFERRED
);
INSERT INTO "sse_chat_message" VALUES('0198df1bb23473c392ad55040a739dae','27aecfa010c7ca88c1dad14f43705f30','','user','complete','{"version":1,"ui_id":"question-1","parts":[{"type":"text","text":"Where is order 6?"}]}');
INSERT INTO "sse_chat_message" VALUES('0198df1bb25774e195eec4b006b5127e','27aecfa010c7ca88c1dad14f43705f30','0198df1bb23473c392ad55040a739dae','assistant','complete','{"version":1,"history":[{"role":"assistant","content":"Order 6 does not exist."}],"events":[["content",{"text":"Order 6 does not exist."}],["end",{"citations":[]}]],"usage":{"prompt_tokens":10,"completion_tokens":5,"total_tokens":15,"cached_tokens":null,"reasoning_tokens":null,"cache_write_tokens":null,"cost":null,"estimated":false},"dropped_message_count":0}');
INSERT INTO "sse_chat_message" VALUES('0198df1bb2a872a39c1e9048c3bf0910','27aecfa010c7ca88c1dad14f43705f30','','user','complete','{"version":1,"ui_id":"question-1","parts":[{"type":"text","text":"Where is order 7?"}]}');
INSERT INTO "sse_chat_message" VALUES('0198df1bb2aa73c89e5ee86c1871b4e3','27aecfa010c7ca88c1dad14f43705f30','0198df1bb2a872a39c1e9048c3bf0910','assistant','complete','{"version":1,"history":[{"role":"assistant","content":null,"tool_calls":[{"id":"call_1","type":"function","function":{"name":"get_order","arguments":"{\"order_id\":7}"}}],"provider_state":{"version":1,"vendor":"anthropic","scope":"07e8376e","blocks":[{"type":"thinking","thinking":"Look it up.","signature":"fake-signature"},{"type":"tool_use","id":"call_1","name":"get_order","input":{"order_id":7}}]}},{"role":"tool","tool_call_id":"call_1","content":"{\"status\":\"shipped\"}"},{"role":"assistant","content":"It has shipped 🙂"}],"events":[["thinking",{"text":"Look it up."}],["tool_arguments",{"id":"call_1","name":"get_order","text":""}],["tool_call",{"id":"call_1","name":"get_order","arguments":"{\"order_id\":7}","runs_on_server":true}],["tool_result",{"id":"call_1","name":"get_order","output":{"status":"shipped"},"is_error":false}],["content",{"text":"It has shipped 🙂"}],["end",{"citations":[]}]],"usage":{"prompt_tokens":50,"completion_tokens":13,"total_tokens":63,"cached_tokens":null,"reasoning_tokens":null,"cache_write_tokens":null,"cost":null,"estimated":false},"dropped_message_count":0}');
INSERT INTO "sse_chat_message" VALUES('0198df1bb2ca768ebc95921c05889d15','27aecfa010c7ca88c1dad14f43705f30','0198df1bb2aa73c89e5ee86c1871b4e3','user','complete','{"version":1,"ui_id":"question-2","parts":[{"type":"file","mediaType":"image/png","filename":"box.png","url":"data:image/png;base64,iVBORw0KGgo="},{"type":"text","text":"It''s damaged."}]}');
INSERT INTO "sse_chat_message" VALUES('0198df1bb2cb77c7a92430d3f86f6340','27aecfa010c7ca88c1dad14f43705f30','0198df1bb2ca768ebc95921c05889d15','assistant','awaiting_approval','{"version":1,"history":[{"role":"assistant","content":"I can refund it.","tool_calls":[{"id":"call_2","type":"function","function":{"name":"refund","arguments":"{\"order_id\":7}"}}],"provider_state":{"version":1,"vendor":"anthropic","scope":"07e8376e","blocks":[{"type":"thinking","thinking":"The box is damaged.","signature":"fake-signature"},{"type":"text","text":"I can refund it."},{"type":"tool_use","id":"call_2","name":"refund","input":{"order_id":7}}]}}],"events":[["thinking",{"text":"The box is damaged."}],["content",{"text":"I can refund it."}],["tool_arguments",{"id":"call_2","name":"refund","text":""}],["tool_call",{"id":"call_2","name":"refund","arguments":"{\"order_id\":7}","runs_on_server":true}],["approval_request",{"id":"call_2","name":"refund","arguments":"{\"order_id\":7}"}],["end",{"citations":[]}]],"usage":{"prompt_tokens":40,"completion_tokens":8,"total_tokens":48,"cached_tokens":null,"reasoning_tokens":null,"cache_write_tokens":null,"cost":null,"estimated":false},"dropped_message_count":0}');
INSERT INTO "sse_chat_message" VALUES('0198df1bb70b7529a33ce8026297da8c','f63551e1508b10e3fa5c97ed72c98f7c','','user','complete','{"version":1,"ui_id":"question-1","parts":[{"type":"text","text":"What is the return policy?"}]}');
INSERT INTO "sse_chat_message" VALUES('0198df1bb71c72ba9a667bbee542ed3a','f63551e1508b10e3fa5c97ed72c98f7c','0198df1bb70b7529a33ce8026297da8c','assistant','running','{"version":1,"history":[{"role":"assistant","content":"Returns are"}],"events":[["content",{"text":"Returns are"}]],"usage":{"prompt_tokens":0,"completion_tokens":0,"total_tokens":0,"cached_tokens":null,"reasoning_tokens":null,"cache_write_tokens":null,"cost":null,"estimated":false},"dropped_message_count":0}');
CREATE TABLE sse_chat_usage (
	run_id VARCHAR(32) NOT NULL,
	owner VARCHAR(255) NOT NULL,
	ended_at BIGINT NOT NULL,
	prompt_tokens BIGINT NOT NULL,
	completion_tokens BIGINT NOT NULL,
	total_tokens BIGINT NOT NULL,
	cached_tokens BIGINT,
	reasoning_tokens BIGINT,
	cache_write_tokens BIGINT,
	cost REAL,
	estimated BOOLEAN NOT NULL,
	PRIMARY KEY (run_id)
);
INSERT INTO "sse_chat_usage" VALUES('030d776f71a506505982b7b169ce8daf','alice',1756089791138775,10,5,15,NULL,NULL,NULL,NULL,0);
INSERT INTO "sse_chat_usage" VALUES('0e66e83eaefdcb35bdf0171ad7df1905','alice',1756089791170836,50,13,63,NULL,NULL,NULL,NULL,0);
INSERT INTO "sse_chat_usage" VALUES('4c98a852f2bc590c14b22837f6d3d0ff','alice',1756089791195085,40,8,48,NULL,NULL,NULL,NULL,0);
INSERT INTO "sse_chat_conversation" VALUES('ab49236e258f19b99a1aff0866a98d8a','bob','retry','Hi',1799296148741222,1799296148837828,4,'01a2ee686565722bba21da7f679f1018','',1799296160843660,NULL);
INSERT INTO "sse_chat_message" VALUES('01a2ee6864ec72518042dc790954372c','ab49236e258f19b99a1aff0866a98d8a','','user','complete','{"version":1,"ui_id":"question-1","parts":[{"type":"text","text":"Hi"}]}');
INSERT INTO "sse_chat_message" VALUES('01a2ee686505758aa61750fe6e5d0dd9','ab49236e258f19b99a1aff0866a98d8a','01a2ee6864ec72518042dc790954372c','assistant','complete','{"version":1,"history":[{"role":"assistant","content":"Hello"}],"events":[["content",{"text":"Hello"}],["end",{"citations":[]}]],"usage":{"prompt_tokens":1,"completion_tokens":1,"total_tokens":2,"cached_tokens":null,"reasoning_tokens":null,"cache_write_tokens":null,"cost":null,"estimated":false},"dropped_message_count":0,"models":[{"provider":"openai-compatible","model":"fake"}],"last_run":{"finish_reason":"stop","first_token_seconds":0.005064875000243774,"tokens_per_second":235.20877841715344,"duration_seconds":0.07724105599845643,"error_type":null,"error_text":null,"retry_after_seconds":null}}');
INSERT INTO "sse_chat_message" VALUES('01a2ee686565722bba21da7f679f1018','ab49236e258f19b99a1aff0866a98d8a','01a2ee6864ec72518042dc790954372c','assistant','failed','{"version":1,"history":[],"events":[["end",{"citations":[]}]],"usage":{"prompt_tokens":0,"completion_tokens":0,"total_tokens":0,"cached_tokens":null,"reasoning_tokens":null,"cache_write_tokens":null,"cost":null,"estimated":false},"dropped_message_count":0,"last_run":{"finish_reason":null,"first_token_seconds":null,"tokens_per_second":null,"duration_seconds":0.004145522998442175,"error_type":"RateLimitError","error_text":null,"retry_after_seconds":120},"fallback_id":"01a2ee686505758aa61750fe6e5d0dd9"}');
INSERT INTO "sse_chat_usage" VALUES('ee5f3cb7daefd39d8797dbf69a5df78f','bob',1799296148829690,1,1,2,NULL,NULL,NULL,NULL,0);
CREATE INDEX sse_chat_conversation_list ON sse_chat_conversation (owner, updated_at, "key");
CREATE INDEX sse_chat_usage_owner ON sse_chat_usage (owner, ended_at);
CREATE INDEX sse_chat_message_conversation ON sse_chat_message (conversation_key);
COMMIT;
